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
    /// What has come in since a piece of a file last went out. The parser holds all of it.
    held: Arc<AtomicU64>,
}

impl Form {
    /// Fails with `excess` once it holds more than `most`.
    pub(crate) fn new(
        content_type: &str,
        body: Payload,
        most: ByteSize,
        excess: &'static str,
    ) -> Result<Self> {
        let held = Arc::new(AtomicU64::new(0));
        let counted = held.clone();
        let bounded = body.map(move |chunk| {
            let chunk = chunk?;
            let fits = counted.fetch_add(chunk.len() as u64, Relaxed) <= most.0;
            fits.then_some(chunk).ok_or_else(|| io::Error::other(format!("above {most}, {excess}")))
        });
        // multer reads for as long as the body is ready, so it must be made to stop and hand over.
        let paced = bounded.then(async |chunk| {
            if chunk.as_ref().is_ok_and(|chunk| chunk.len() >= LARGE_CHUNK) {
                yield_now().await;
            }
            chunk
        });
        // It also takes a form for cut off if all of it, and its end, arrive between two of its first reads.
        let pause = stream::once(yield_now()).filter_map(async |()| None);
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        Ok(Self { parts: Multipart::new(paced.chain(pause), boundary), held })
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Field<'static>>> {
        self.parts.next_field().await.map_err(malformed)
    }

    /// A part of any size.
    pub(crate) fn stream(&self, part: Field<'static>) -> Upload {
        let held = self.held.clone();
        Upload::Stream(
            part.inspect(move |_| held.store(0, Relaxed)).map_err(io::Error::other).boxed(),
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
