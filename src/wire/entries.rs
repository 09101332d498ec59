//! Counts a message's entries before it is decoded. An empty one takes two bytes on the wire, and 32 in memory.

use prost::{
    Name,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::{Kind, MessageDescriptor};

use super::API;
use crate::model::{Error, Result, limits};

/// These are the payloads of the largest `Submit`, and all that its spec can have.
const MOST_ENTRIES: usize = limits::DETACHED_TASKS + limits::STORED_SPEC_BYTES / 2;

/// A malformed message passes, since decoding it gives the better error.
pub fn check<M: Name>(encoded: &[u8]) -> Result<()> {
    let mut count = 0;
    if encoded.len() > 2 * MOST_ENTRIES
        && let Some(descriptor) = API.get_message_by_name(&M::full_name())
    {
        add_entries(encoded, &descriptor, &mut count);
    }
    if count > MOST_ENTRIES {
        let limit = limits::DETACHED_TASKS;
        return Err(Error::invalid(format!("too many tasks or other entries in one message: the limit is {limit}")));
    }
    Ok(())
}

/// No message of the API contains itself, so the recursion is shallow.
fn add_entries(mut encoded: &[u8], descriptor: &MessageDescriptor, count: &mut usize) -> Option<()> {
    let nested: Vec<_> = descriptor.fields().filter(|field| matches!(field.kind(), Kind::Message(_))).collect();
    while !encoded.is_empty() && *count <= MOST_ENTRIES {
        *count += 1;
        let (number, wire_type) = decode_key(&mut encoded).ok()?;
        match nested.iter().find(|field| field.number() == number) {
            Some(field) if wire_type == WireType::LengthDelimited => {
                let length = decode_varint(&mut encoded).ok()?;
                add_entries(encoded.split_off(..length as usize)?, field.kind().as_message()?, count)?;
            }
            _ => skip_field(wire_type, number, &mut encoded, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::wire::api::{SubmitRequest, job_spec};

    #[test]
    fn entries_count_at_any_depth_and_what_is_in_a_payload_does_not() {
        let wrap = |number: u32, inner: Vec<u8>| {
            let mut outer = Vec::new();
            prost::encoding::bytes::encode(number, &inner, &mut outer);
            outer
        };
        let many =
            job_spec::Command { args: vec![String::new()], ..Default::default() }.encode_to_vec().repeat(MOST_ENTRIES);
        assert!(check::<SubmitRequest>(&wrap(1, wrap(1, many.clone()))).is_err());
        assert!(check::<SubmitRequest>(&wrap(2, many)).is_ok());
    }
}
