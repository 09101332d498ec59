//! The inputs and the result of a Rust task or call that has a future.

use bytes::Bytes;

use super::memory::Mapping;
use crate::model::{Arguments, Failed, Failure, FailureKind, ValueRef, limits};

/// A node's value store, from inside its agent or from a worker.
pub trait Values {
    /// Waits until the value is on this node, and maps it.
    fn open(&self, value: &ValueRef) -> Result<Mapping, Failure>;

    /// Makes a value of these parts, and returns its reference.
    fn put(&self, parts: &[&[u8]]) -> Result<Bytes, Failure>;

    /// Returns the data that these bytes are or refer to. A value that is lost fails with its reference.
    fn data(&self, bytes: Bytes) -> Result<Bytes, Failed> {
        let Some(value) = ValueRef::decode(&bytes) else { return Ok(bytes) };
        self.open(&value).map(Bytes::from_owner).map_err(|failure| match failure.kind {
            FailureKind::ValueLost => (failure, bytes),
            _ => (failure, Bytes::new()),
        })
    }

    /// Runs a handler with its payload and inputs. Only an owner that has sent inputs can take a reference back.
    fn run(&self, payload: &Bytes, handler: impl FnOnce(Arguments) -> Result<Bytes, Failure>) -> Result<Bytes, Failed> {
        let without_value = |failure| (failure, Bytes::new());
        let payload = self.data(payload.clone())?;
        let Some(Arguments { payload, inputs }) = Arguments::decode(&payload) else {
            return handler(Arguments { payload, inputs: Vec::new() }).map_err(without_value);
        };
        let inputs = inputs.into_iter().map(|input| self.data(input)).collect::<Result<_, _>>()?;
        let result = handler(Arguments { payload: self.data(payload)?, inputs }).map_err(without_value)?;
        if result.len() < limits::VALUE_BYTES { Ok(result) } else { self.put(&[&result]).map_err(without_value) }
    }
}
