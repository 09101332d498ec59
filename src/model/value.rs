//! Values: large arguments and results, which stay in value stores while small references to them travel.
//!
//! A reference takes the place of a payload or a result, and is told from one by its first bytes. So the scheduler, the
//! reports and the worker protocol carry it without knowing.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};

use super::{Failure, FailureKind, NodeId, OwnerId, ValueId};

/// Neither a pickle nor text starts with a zero, and the rest is random enough for no other data to start like this.
const REFERENCE_MARK: &[u8; 12] = b"\0\xb1\x11\xe7value\x9c\x4d\x01";
const ARGUMENTS_MARK: &[u8; 12] = b"\0\xb1\x11\xe7input\x9c\x4d\x01";
const REFERENCE_BYTES: usize = REFERENCE_MARK.len() + 8 + 8 + 1 + 8 + 16;

/// Whose value store it is. Each agent and each owner has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    Node(NodeId),
    Owner(OwnerId),
}

/// The secret that opens one value store. It travels only on connections that have proved the cluster's credentials.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StoreKey(pub [u8; 16]);

impl fmt::Debug for StoreKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("StoreKey(…)")
    }
}

/// A reference to a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ValueRef {
    pub id: ValueId,
    pub size: u64,
    /// Where it was made. With the key, a process on the same machine gets it from there without asking the server.
    pub origin: Location,
    pub key: StoreKey,
}

impl ValueRef {
    pub fn encode(&self) -> Bytes {
        let (kind, origin) = match self.origin {
            Location::Node(node) => (0, node.0),
            Location::Owner(owner) => (1, owner.0),
        };
        let mut bytes = REFERENCE_MARK.to_vec();
        bytes.put_u64(self.id.0);
        bytes.put_u64(self.size);
        bytes.put_u8(kind);
        bytes.put_u64(origin);
        bytes.put_slice(&self.key.0);
        bytes.into()
    }

    /// Returns `None` if the bytes are ordinary data.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(REFERENCE_MARK).filter(|_| bytes.len() == REFERENCE_BYTES)?;
        let (id, size) = (ValueId(rest.get_u64()), rest.get_u64());
        let origin = match (rest.get_u8(), rest.get_u64()) {
            (0, node) => Location::Node(NodeId(node)),
            (_, owner) => Location::Owner(OwnerId(owner)),
        };
        Some(Self { id, size, origin, key: StoreKey(rest.try_into().ok()?) })
    }

    /// The length of the data, whether these bytes are the data or a reference to it.
    #[inline]
    pub fn size_of(bytes: &[u8]) -> usize {
        Self::decode(bytes).map_or(bytes.len(), |value| value.size as usize)
    }

    pub fn lost(&self, why: &str) -> Failure {
        FailureKind::ValueLost.because(format!("a value of {} is lost: {why}", bytesize::ByteSize(self.size)))
    }
}

/// The failure of a task that has reported an error. A task that could not get an input returns its reference.
pub fn failure_kind_of(value: &[u8]) -> FailureKind {
    if ValueRef::decode(value).is_some() { FailureKind::ValueLost } else { FailureKind::Failed }
}

/// The payload of a task or a call that has inputs, which are the results of futures. Each is data or a reference.
#[derive(Clone, Debug, PartialEq)]
pub struct Arguments {
    pub payload: Bytes,
    pub inputs: Vec<Bytes>,
}

/// Returns the same bytes, which now keep the others for as long as they last. A reference keeps its value in turn.
pub(crate) fn keeping(bytes: Bytes, kept: Vec<Bytes>) -> Bytes {
    struct Keeping(Bytes, #[expect(dead_code, reason = "they are only held")] Vec<Bytes>);

    impl AsRef<[u8]> for Keeping {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    if kept.is_empty() { bytes } else { Bytes::from_owner(Keeping(bytes, kept)) }
}

impl Arguments {
    fn parts(&self) -> impl Iterator<Item = &Bytes> {
        std::iter::once(&self.payload).chain(&self.inputs)
    }

    /// The size of a payload or a context, with that of all the values that it refers to.
    pub(crate) fn size_of(bytes: &Bytes) -> usize {
        Self::decode(bytes).map_or(ValueRef::size_of(bytes), |it| it.parts().map(|part| ValueRef::size_of(part)).sum())
    }

    /// The bytes keep the values that they refer to.
    pub fn encode(&self) -> Bytes {
        let largest = self.inputs.iter().filter_map(|input| match ValueRef::decode(input)? {
            ValueRef { size, origin: Location::Node(node), .. } => Some((size, node.0)),
            _ => None,
        });
        let mut bytes = ARGUMENTS_MARK.to_vec();
        bytes.put_u64(largest.max().map_or(0, |(_, node)| node));
        for part in self.parts() {
            bytes.put_u64(part.len() as u64);
            bytes.put_slice(part);
        }
        keeping(bytes.into(), self.parts().filter(|part| ValueRef::decode(part).is_some()).cloned().collect())
    }

    /// Returns `None` if the bytes are an ordinary payload.
    pub fn decode(bytes: &Bytes) -> Option<Self> {
        let mut rest = bytes.slice_ref(bytes.strip_prefix(ARGUMENTS_MARK)?.get(8..)?);
        let mut parts = Vec::new();
        while !rest.is_empty() {
            let length = rest.try_get_u64().ok().filter(|length| *length <= rest.len() as u64)?;
            parts.push(rest.split_to(length as usize));
        }
        let mut parts = parts.into_iter();
        Some(Self { payload: parts.next()?, inputs: parts.collect() })
    }

    /// The node that made the largest input of a task with this payload.
    pub fn nearest_node(bytes: &[u8]) -> Option<NodeId> {
        NodeId::new(bytes.strip_prefix(ARGUMENTS_MARK)?.try_get_u64().ok()?)
    }
}
