use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use sandgate_link::{
    Payload, Refusal,
    calls::{Range, ReadFile, Reading},
    wire,
};

use super::{Files, not_a_file};

/// A file that reports at most this size is read in one go. That also finds the true size of a file
/// in `/proc` or `/sys`.
const SMALL_FILE_BYTES: u64 = 64 << 10;
const UNSIZED_LIMIT: u64 = 16 << 20;

pub(crate) async fn read(
    files: &Files,
    call: ReadFile,
    _: Payload,
) -> Result<(Reading, Option<Payload>), Refusal> {
    let failed = |error| Refusal::cannot(format!("read {}", call.path), error);
    let (reading, payload) = open(&files.workspace.path(&call.path), call.range).map_err(failed)?;
    Ok((reading, Some(payload)))
}

fn open(path: &Path, range: Option<Range>) -> io::Result<(Reading, Payload)> {
    // Check the type first, because merely opening a pipe or a device has side effects.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(not_a_file(&metadata));
    }
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let size = file.metadata()?.len();
    if size > SMALL_FILE_BYTES {
        let reading = select(size, range);
        file.seek(SeekFrom::Start(reading.start))?;
        return Ok((reading, chunks(file, reading.length)));
    }
    let mut content = Vec::with_capacity(size as usize + 1);
    if file.take(UNSIZED_LIMIT).read_to_end(&mut content)? as u64 == UNSIZED_LIMIT {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "it has no size and seems endless",
        ));
    }
    let reading = select(content.len() as u64, range);
    let part =
        Bytes::from(content).slice(reading.start as usize..).slice(..reading.length as usize);
    Ok((reading, stream::iter([Ok(part)]).boxed()))
}

fn select(file_size: u64, range: Option<Range>) -> Reading {
    let (start, length) = match range {
        None => (0, None),
        Some(Range::From { start, length }) => (start.min(file_size), length),
        Some(Range::Last(length)) => (file_size.saturating_sub(length), None),
    };
    Reading { file_size, start, length: length.unwrap_or(u64::MAX).min(file_size - start) }
}

fn chunks(file: File, length: u64) -> Payload {
    let chunks = stream::try_unfold((file, length), async |(file, left)| {
        if left == 0 {
            return Ok(None);
        }
        tokio::task::consume_budget().await;
        let mut chunk = Vec::with_capacity(left.min(wire::FRAME_SIZE.into()) as usize);
        match rustix::io::read(&file, rustix::buffer::spare_capacity(&mut chunk))? {
            0 => Err(io::Error::other("the file shrank while it was read")),
            read => Ok(Some((chunk.into(), (file, left - read as u64)))),
        }
    });
    chunks.boxed()
}
