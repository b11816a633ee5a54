//! Whatever an agent sends, the gateway reads it alike however it is cut, and never takes a part for the whole.
#![no_main]

use std::convert::Infallible;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, executor::block_on, stream};
use http::{HeaderMap, HeaderValue};
use http_body_util::StreamBody;
use hyper::body::Frame;
use sandgate_link::{
    calls::{OutputEvent, Process},
    records, wire,
};
use serde::de::{DeserializeOwned, IgnoredAny};

const LIMIT: usize = 1000;

fn payload_after<T: DeserializeOwned>(body: &[u8], size: usize, whole: bool) -> Option<Vec<u8>> {
    let trailers = HeaderMap::from_iter([("whole".parse().unwrap(), HeaderValue::from(1))]);
    let data = body.chunks(size).map(|piece| Frame::data(Bytes::copy_from_slice(piece)));
    let frames = Vec::from_iter(data.chain(whole.then(|| Frame::trailers(trailers))));
    let body = StreamBody::new(stream::iter(frames).map(Ok::<_, Infallible>));
    let (_, payload) = block_on(wire::decode::<T, _>(body, LIMIT)).ok()?;
    Some(block_on(payload.try_collect::<Vec<_>>()).ok()?.concat())
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (size, body) = (usize::from(input.0) + 1, input.1);
    let payload = payload_after::<IgnoredAny>(body, size, true);
    assert_eq!(payload, payload_after::<IgnoredAny>(body, usize::MAX, true));
    payload_after::<Process>(body, size, true);

    let Some(payload) = payload.filter(|_| body[4] != 0) else { return };
    let length = u32::from_be_bytes(*body.first_chunk().unwrap()) as usize;
    assert!(length <= LIMIT && payload == body[5 + length..]);
    assert_eq!(payload_after::<IgnoredAny>(body, size, false), None);

    let events = records::decode::<OutputEvent>(stream::iter([Ok(payload.into())]).boxed());
    if let Ok(events) = block_on(events.try_collect::<Vec<_>>()) {
        let again = records::decode::<OutputEvent>(records::encode(stream::iter(
            events.clone().into_iter().map(Ok),
        )));
        assert_eq!(block_on(again.try_collect::<Vec<_>>()).unwrap(), events);
    }
});
