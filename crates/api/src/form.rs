//! Multipart forms, parsed as they stream in.

use futures::{StreamExt, stream};
use multer::Multipart;
use sandgate_link::Payload;
use tokio::task::yield_now;

const LARGE_CHUNK: usize = 16 << 10;

pub(crate) fn parts(content_type: &str, body: Payload) -> multer::Result<Multipart<'static>> {
    // multer reads for as long as the body is ready, so it must be made to stop and hand over.
    let paced = body.then(async |chunk| {
        if chunk.as_ref().is_ok_and(|chunk| chunk.len() >= LARGE_CHUNK) {
            yield_now().await;
        }
        chunk
    });
    // It also takes a form for cut off if all of it, and its end, arrive between two of its first reads.
    let pause = stream::once(yield_now()).filter_map(async |()| None);
    Ok(Multipart::new(paced.chain(pause), multer::parse_boundary(content_type)?))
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
        let mut form = parts("multipart/form-data; boundary=b", body.boxed()).unwrap();
        assert_eq!(form.next_field().await.unwrap().unwrap().text().await.unwrap(), "text");
    }
}
