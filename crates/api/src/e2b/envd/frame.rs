//! The frames of a Connect stream: a flag byte, a 4-byte length and a message.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;

pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;
const PREFIX_LENGTH: usize = 5;
const LAST: u8 = 2;

/// An encoded frame, ready to send.
pub(super) struct Frame(pub(super) Bytes);

#[derive(Debug, thiserror::Error)]
#[error("expected Connect frames of up to 16 MiB")]
pub(super) struct TooLong;

impl Frame {
    pub(super) fn json(message: &impl Serialize) -> Self {
        Self::of(0, &[&serde_json::to_vec(message).unwrap_or_default()])
    }

    /// Builds a frame from parts that are already JSON. This spares base64 data a pass for escaping.
    pub(super) fn joined(parts: &[&[u8]]) -> Self {
        Self::of(0, parts)
    }

    pub(super) fn last(ending: &impl Serialize) -> Self {
        Self::of(LAST, &[&serde_json::to_vec(ending).unwrap_or_default()])
    }

    fn of(flags: u8, parts: &[&[u8]]) -> Self {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut bytes = Vec::with_capacity(PREFIX_LENGTH + length);
        bytes.push(flags);
        bytes.extend((length as u32).to_be_bytes());
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Self(bytes.into())
    }
}

/// Removes the first frame from `unread` and returns its message, or `None` if the frame is incomplete.
pub(super) fn take_message(unread: &mut BytesMut) -> Result<Option<BytesMut>, TooLong> {
    let Some(&[_flags, ref length @ ..]) = unread.first_chunk::<PREFIX_LENGTH>() else {
        return Ok(None);
    };
    match u32::from_be_bytes(*length) as usize {
        length if length > MAX_MESSAGE_BYTES => Err(TooLong),
        length if unread.len() < PREFIX_LENGTH + length => Ok(None),
        length => {
            unread.advance(PREFIX_LENGTH);
            Ok(Some(unread.split_to(length)))
        }
    }
}
