//! JSON replies that carry a sandbox's bytes as text.
//!
//! Escaping makes such bytes up to six times as long, and takes time. So a long [`Text`] is serialised as a
//! placeholder, and is encoded a piece at a time as the client reads the reply.

use std::{cell::RefCell, convert::Infallible};

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::{Serialize, Serializer};

use crate::text::{escaped, unfinished_length};

/// How many bytes of a reply's texts are encoded at once, before the rest is deferred.
const MAX_INLINE_BYTES: usize = 64 << 10;
/// A multiple of 3, so that pieces of base64 can be joined.
const PIECE_BYTES: usize = 48 << 10;

/// Bytes that are serialised as a JSON string.
#[derive(Clone, Debug, Default)]
pub(crate) struct Text {
    parts: Vec<Bytes>,
    base64: bool,
}

/// The long texts of the reply that this thread is serialising.
#[derive(Default)]
struct Deferred {
    /// Delimits placeholders. It is random, so that no other string in the reply contains it.
    marker: String,
    texts: Vec<Text>,
    bytes_inline: usize,
}

thread_local! {
    static DEFERRED: RefCell<Option<Deferred>> = const { RefCell::new(None) };
}

impl Text {
    /// A byte that is not UTF-8 appears as `\xff`.
    pub(crate) fn new(bytes: impl Into<Bytes>) -> Self {
        Self { parts: vec![bytes.into()], base64: false }
    }

    pub(crate) fn base64(bytes: Bytes) -> Self {
        Self { parts: vec![bytes], base64: true }
    }

    pub(crate) fn followed_by(mut self, next: Self) -> Self {
        self.parts.extend(next.parts);
        self
    }

    fn len(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    fn pieces(self) -> impl Iterator<Item = String> {
        self.parts.into_iter().flat_map(move |mut rest| {
            std::iter::from_fn(move || {
                let mut length = rest.len().min(PIECE_BYTES);
                if !self.base64 && length < rest.len() {
                    length -= unfinished_length(&rest[..length]);
                }
                let piece = Some(rest.split_to(length)).filter(|piece| !piece.is_empty())?;
                Some(if self.base64 { BASE64_STANDARD.encode(piece) } else { escaped(&piece) })
            })
        })
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let placeholder = DEFERRED.with_borrow_mut(|deferred| deferred.as_mut()?.defer(self));
        to.serialize_str(&placeholder.unwrap_or_else(|| self.clone().pieces().collect()))
    }
}

impl Deferred {
    /// Returns a placeholder for the text, or `None` if the text is short enough to encode now.
    fn defer(&mut self, text: &Text) -> Option<String> {
        if self.bytes_inline + text.len() <= MAX_INLINE_BYTES {
            self.bytes_inline += text.len();
            return None;
        }
        if self.marker.is_empty() {
            self.marker = format!("{:032x}", rand::random::<u128>());
        }
        self.texts.push(text.clone());
        Some(format!("{0}{1}{0}", self.marker, self.texts.len() - 1))
    }
}

pub(crate) fn json(value: &impl Serialize) -> Response {
    DEFERRED.set(Some(Deferred::default()));
    let json = serde_json::to_string(value);
    let Deferred { marker, texts, .. } = DEFERRED.take().unwrap_or_default();
    let body = match json {
        Ok(json) if texts.is_empty() => Body::from(json),
        Ok(json) => {
            let pieces = stream::iter(expand(&json, &marker, &texts)).then(async |piece| {
                // Yield, so that a fast client cannot starve this thread's other tasks.
                tokio::task::yield_now().await;
                Ok::<_, Infallible>(piece)
            });
            Body::from_stream(pieces)
        }
        Err(error) => {
            return (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response();
        }
    };
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// Replaces each placeholder with its text. Split at `marker`, the input alternates between JSON
/// and indexes into `texts`.
fn expand(json: &str, marker: &str, texts: &[Text]) -> impl Iterator<Item = Bytes> + use<> {
    let mut sections = json.split(marker);
    let mut pairs = Vec::new();
    while let Some(json) = sections.next() {
        let text = sections.next().and_then(|number| texts.get(number.parse::<usize>().ok()?));
        pairs.push((Bytes::from(json.to_owned()), text.cloned().unwrap_or_default()));
    }
    let without_quotes = |piece: String| {
        let quoted = Bytes::from(serde_json::to_vec(&piece).expect("any string can be serialised"));
        quoted.slice(1..quoted.len() - 1)
    };
    pairs
        .into_iter()
        .flat_map(move |(json, text)| [json].into_iter().chain(text.pieces().map(without_quotes)))
}

/// Runs CPU-bound work on `length` bytes. Above 1 MiB, this thread's other tasks move to another
/// thread first.
pub(crate) fn block_in_place_if_large<T>(length: usize, work: impl FnOnce() -> T) -> T {
    if length > 1 << 20 { tokio::task::block_in_place(work) } else { work() }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test]
    async fn a_reply_in_pieces_says_what_the_whole_would() {
        const ATOMS: [&[u8]; 7] =
            [b"a", b"\0", b"\"", b"\xff", b"\xf0\x9f", "é".as_bytes(), "😀".as_bytes()];
        let mut random = StdRng::seed_from_u64(1);
        for atoms in [0, 9, 20_000, 30_000, 100_000] {
            let atom = |_| ATOMS[random.random_range(0..ATOMS.len())];
            let bytes = Bytes::from_iter((0..atoms).flat_map(atom).copied());
            let text = Text::new(bytes.clone());
            let reply = (
                &text,
                7,
                Text::base64(bytes.clone()),
                Text::new("so: ").followed_by(text.clone()),
            );

            let body =
                axum::body::to_bytes(super::json(&reply).into_body(), usize::MAX).await.unwrap();
            let whole = escaped(&bytes);
            let expected =
                json!([whole, 7, BASE64_STANDARD.encode(&bytes), format!("so: {whole}")]);
            assert!(serde_json::from_slice::<Value>(&body).unwrap() == expected, "{atoms} atoms");
        }
    }
}
