//! protobuf for gRPC calls, with a check that comes before decoding.

use bytes::Buf;
use prost::{Message, Name};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use super::entries;
use crate::model::Error;

pub struct Codec<Sent, Received>(ProstCodec<Sent, Received>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(ProstCodec::default())
    }
}

pub struct Counting<Received>(ProstDecoder<Received>);

impl<Sent: Message + 'static, Received: Name + Default + 'static> tonic::codec::Codec for Codec<Sent, Received> {
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Counting<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        Counting(self.0.decoder())
    }
}

impl<Received: Name + Default> Decoder for Counting<Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Received>, Status> {
        entries::check::<Received>(buffer.chunk())?;
        // A malformed message gets INVALID_ARGUMENT. tonic would answer with INTERNAL, which clients retry.
        self.0.decode(buffer).map_err(|status| Error::invalid(status.message()).into())
    }
}
