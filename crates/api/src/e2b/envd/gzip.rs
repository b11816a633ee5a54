//! Streaming gzip. Output chunks stay small however well the content compresses.

use std::{
    io::{self, Write},
    mem::take,
};

use bytes::{Buf, Bytes};
use flate2::{
    Compression,
    write::{GzEncoder, MultiGzDecoder},
};
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::Payload;

pub(super) fn compress(plain: Payload) -> Payload {
    through(
        plain,
        GzEncoder::new(Vec::new(), Compression::fast()),
        GzEncoder::get_mut,
        GzEncoder::try_finish,
    )
}

pub(super) fn decompress(packed: Payload) -> Payload {
    through(
        packed,
        MultiGzDecoder::new(Vec::new()),
        MultiGzDecoder::get_mut,
        MultiGzDecoder::try_finish,
    )
}

fn through<Coder: Write + Send + 'static>(
    input: Payload,
    coder: Coder,
    output: fn(&mut Coder) -> &mut Vec<u8>,
    finish: fn(&mut Coder) -> io::Result<()>,
) -> Payload {
    let chunks = stream::try_unfold(Some((input, coder, Bytes::new())), move |state| async move {
        let Some((mut input, mut coder, mut unread)) = state else { return Ok(None) };
        while unread.is_empty() {
            let Some(chunk) = input.try_next().await? else {
                finish(&mut coder)?;
                return Ok(Some((take(output(&mut coder)).into(), None)));
            };
            unread = chunk;
        }
        // A write consumes only enough input to fill the coder's small internal buffer.
        match coder.write(&unread)? {
            0 => return Err(io::Error::other("the gzip data is damaged")),
            taken => unread.advance(taken),
        }
        tokio::task::consume_budget().await;
        Ok(Some((take(output(&mut coder)).into(), Some((input, coder, unread)))))
    });
    chunks.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn chunks(code: fn(Payload) -> Payload, input: &[u8]) -> io::Result<Vec<Bytes>> {
        code(stream::iter([Ok(Bytes::copy_from_slice(input))]).boxed()).try_collect().await
    }

    #[tokio::test]
    async fn a_small_input_comes_out_in_small_chunks_and_a_cut_one_fails() {
        let plain = vec![7; 8 << 20];
        let packed = chunks(compress, &plain).await.unwrap().concat();
        let unpacked = chunks(decompress, &packed).await.unwrap();
        assert!(unpacked.iter().all(|chunk| chunk.len() <= 128 << 10));
        assert!(unpacked.concat() == plain);

        for broken in
            [&packed[..packed.len() - 4], &packed[..packed.len() / 2], b"plain text, not gzip"]
        {
            assert!(chunks(decompress, broken).await.is_err());
        }
    }
}
