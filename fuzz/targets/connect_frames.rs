//! The messages of an envd stream are the same however it is cut, and no byte is lost or made up.
#![no_main]

#[path = "../../crates/api/src/e2b/envd/frame.rs"]
#[expect(dead_code, reason = "this target needs only a part")]
mod frame;

use bytes::BytesMut;
use frame::{Frame, take_message};

/// The messages, and what is left unless a frame was refused.
fn read(body: &[u8], size: usize) -> (Vec<BytesMut>, Option<BytesMut>) {
    let (mut messages, mut unread) = (Vec::new(), BytesMut::new());
    for piece in body.chunks(size) {
        unread.extend_from_slice(piece);
        while let Some(taken) = take_message(&mut unread).transpose() {
            let Ok(message) = taken else { return (messages, None) };
            messages.push(message);
        }
    }
    (messages, Some(unread))
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (size, mut body) = (usize::from(input.0) + 1, input.1);
    let (messages, left) = read(body, size);
    assert_eq!((messages.clone(), left.clone()), read(body, usize::MAX));
    for message in messages {
        // The flags of a request are not kept.
        body = body[1..].strip_prefix(&Frame::joined(&[&message]).0[1..]).unwrap();
    }
    assert!(left.is_none_or(|left| left == body));
});
