use futures::{TryStreamExt, executor::block_on};
use http_body_util::StreamBody;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// Returns the frames of a body, with its data split into pieces of `size` bytes.
fn frames(message: &str, payload: Vec<io::Result<Bytes>>, size: usize) -> Vec<Frame<Bytes>> {
    let sent = block_on(encode(&message, Some(stream::iter(payload).boxed())).collect()).unwrap();
    let trailers = Frame::trailers(sent.trailers().unwrap().clone());
    let data = sent.to_bytes();
    data.chunks(size).map(|piece| Frame::data(data.slice_ref(piece))).chain([trailers]).collect()
}

fn receive(frames: Vec<Frame<Bytes>>, limit: usize) -> io::Result<(String, Vec<u8>)> {
    let body = StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>)));
    let (message, payload) = block_on(decode(body, limit)).map_err(io::Error::other)?;
    Ok((message, block_on(payload.try_collect::<Vec<_>>())?.concat()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_body_survives_any_framing(message: String, payload: Vec<u8>, size in 1..40usize) {
        let frames = frames(&message, vec![Ok(payload.clone().into())], size);
        prop_assert_eq!(receive(frames, 1024).unwrap(), (message, payload));
    }

    #[test]
    fn a_body_cut_short_is_an_error(payload: Vec<u8>, size in 1..40usize, cut: prop::sample::Index) {
        let mut frames = frames("message", vec![Ok(payload.into())], size);
        frames.truncate(cut.index(frames.len()));
        prop_assert!(receive(frames, 1024).is_err());
    }
}

#[test]
fn the_senders_failure_reaches_the_receiver() {
    let payload = vec![Ok("half".into()), Err(io::Error::other("the disk failed"))];
    let error = receive(frames("message", payload, 9), 1024).unwrap_err();
    assert_eq!(error.to_string(), "the disk failed");
}

#[test]
fn a_long_message_is_refused_from_its_prefix_alone() {
    let mut frames = frames(&"x".repeat(99), vec![], PREFIX_LENGTH);
    frames.truncate(1);
    assert!(receive(frames, 50).unwrap_err().to_string().contains("past the limit of 50"));
}
