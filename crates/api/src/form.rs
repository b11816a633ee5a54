//! Multipart forms, parsed as they stream in.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{StreamExt, TryStreamExt, stream};
use multer::{Field, Multipart};
use sandgate_control::Upload;
use sandgate_link::Payload;
use sandgate_model::ByteSize;
use tokio::task::yield_now;

use crate::error::{ApiError, Result};

const LARGE_CHUNK: usize = 16 << 10;

pub(crate) struct Form {
    parts: Multipart<'static>,
    /// The bytes that the parser may be buffering: all received since it last yielded file data.
    buffered: Arc<AtomicU64>,
}

impl Form {
    /// Parsing fails with the message `excess` once more than `max` bytes are buffered.
    pub(crate) fn new(
        content_type: &str,
        body: Payload,
        max: ByteSize,
        excess: &'static str,
    ) -> Result<Self> {
        let buffered = Arc::new(AtomicU64::new(0));
        let counted = buffered.clone();
        let bounded = body.map(move |chunk| {
            let chunk = chunk?;
            let fits = counted.fetch_add(chunk.len() as u64, Relaxed) <= max.0;
            fits.then_some(chunk).ok_or_else(|| io::Error::other(format!("above {max}, {excess}")))
        });
        // multer keeps buffering for as long as the body is ready, so yield to make it hand over data.
        let paced = bounded.then(async |chunk| {
            if chunk.as_ref().is_ok_and(|chunk| chunk.len() >= LARGE_CHUNK) {
                yield_now().await;
            }
            chunk
        });
        // multer reports a form as truncated if the data and the end of the stream arrive together
        // between its first reads, so yield before the end.
        let pause = stream::once(yield_now()).filter_map(async |()| None);
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        Ok(Self { parts: Multipart::new(paced.chain(pause), boundary), buffered })
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Field<'static>>> {
        self.parts.next_field().await.map_err(malformed)
    }

    /// Streams a part of any size.
    pub(crate) fn stream(&self, part: Field<'static>) -> Upload {
        let buffered = self.buffered.clone();
        Upload::Stream(
            part.inspect(move |_| buffered.store(0, Relaxed)).map_err(io::Error::other).boxed(),
        )
    }
}

pub(crate) fn malformed(cause: multer::Error) -> ApiError {
    match cause {
        multer::Error::StreamReadFailed(cause) => ApiError::invalid("the multipart form", cause),
        cause => ApiError::invalid("the multipart form", cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_form_that_arrives_late_and_all_at_once_is_whole() {
        let body = stream::once(async {
            yield_now().await;
            Ok("--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\ntext\r\n--b--\r\n".into())
        });
        let mut form =
            Form::new("multipart/form-data; boundary=b", body.boxed(), ByteSize::mib(1), "")
                .unwrap();
        assert_eq!(form.next().await.unwrap().unwrap().text().await.unwrap(), "text");
    }
}
