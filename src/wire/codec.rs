//! protobuf for gRPC calls, with a check that comes before decoding.

use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, decode_key, skip_field},
};
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::model::{Error, limits};

/// The most fields that a message may have: the payloads of the largest `Submit`, and its other two fields.
const MOST_FIELDS: usize = limits::DETACHED_TASKS + 2;

pub struct Codec<Sent, Received>(ProstCodec<Sent, Received>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(ProstCodec::default())
    }
}

pub struct Counting<Received>(ProstDecoder<Received>);

impl<Sent: Message + 'static, Received: Message + Default + 'static> tonic::codec::Codec for Codec<Sent, Received> {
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

impl<Received: Message + Default> Decoder for Counting<Received> {
    type Item = Received;
    type Error = Status;

    /// An empty payload takes two bytes on the wire and 32 in memory, so the fields are counted before they are
    /// decoded.
    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Received>, Status> {
        if buffer.remaining() > 2 * MOST_FIELDS && has_too_many_fields(buffer.chunk()) {
            let limit = limits::DETACHED_TASKS;
            return Err(Error::invalid(format!("too many tasks in a detached job: the limit is {limit}")).into());
        }
        // A malformed message gets INVALID_ARGUMENT. tonic would answer with INTERNAL, which clients retry.
        self.0.decode(buffer).map_err(|status| Error::invalid(status.message()).into())
    }
}

fn has_too_many_fields(mut message: &[u8]) -> bool {
    let skip_one = || {
        let (tag, wire_type) = decode_key(&mut message).ok()?;
        skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()
    };
    std::iter::from_fn(skip_one).nth(MOST_FIELDS).is_some()
}
