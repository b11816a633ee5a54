//! Encodes and decodes a payload that is a series of length-prefixed messages.

use std::io;

use futures::{Stream, StreamExt, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::{codec::LengthDelimitedCodec, io::StreamReader};

use crate::{Payload, wire};

const RECORD_LIMIT: usize = 1 << 20;

pub fn encode<T: Serialize>(
    records: impl Stream<Item = io::Result<T>> + Send + 'static,
) -> Payload {
    let framed = records.map(|record| {
        let message = rmp_serde::to_vec_named(&record?).map_err(io::Error::other)?;
        Ok([&(message.len() as u32).to_be_bytes()[..], &message].concat().into())
    });
    framed.boxed()
}

pub fn decode<T: DeserializeOwned>(payload: Payload) -> impl Stream<Item = io::Result<T>> {
    let frames = LengthDelimitedCodec::builder()
        .max_frame_length(RECORD_LIMIT)
        .new_read(StreamReader::new(payload));
    frames.and_then(|frame| std::future::ready(wire::parse(&frame).map_err(io::Error::other)))
}
