//! Getting one layer into the cache.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use flate2::bufread::MultiGzDecoder;
use sandgate_jail::Task;
use sandgate_model::ByteSize;
use tokio::{process::Child, task::spawn_blocking};

use super::{
    cache::{Audience, Cache, Scratch},
    error::{ImageError, Result},
    record::Record,
};
use crate::{
    local::jail,
    registry::{Digest, Digesting, RegistryError},
};

const FILES: &str = "files";
const SIZE: &str = "size";
const BUFFER_BYTES: usize = 1 << 16;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

/// How much more of an image may be unpacked.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub limit: ByteSize,
    pub used: u64,
}

impl Room {
    fn left(self) -> u64 {
        self.limit.0.saturating_sub(self.used)
    }

    /// Passes `bytes` through if they fit.
    pub(super) fn take(self, bytes: u64) -> Result<u64> {
        if bytes <= self.left() { Ok(bytes) } else { Err(ImageError::TooLarge(self.limit)) }
    }

    /// Copies no more than there is room for.
    pub(super) fn copy(self, from: impl Read, to: &mut impl Write) -> Result<u64> {
        let from = from.take(self.left().saturating_add(1));
        self.take(io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, from), to)?)
    }
}

/// What a layer in the cache takes on disk.
pub(super) fn size_of(layer: &Path) -> u64 {
    fs::read_to_string(layer.join(SIZE)).ok().and_then(|size| size.parse().ok()).unwrap_or(0)
}

fn files_of(layer: &Path) -> PathBuf {
    layer.join(FILES)
}

/// Archives do not say how their layers are compressed, so the first bytes decide.
pub(super) fn decompressed<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let mut magic = Vec::new();
    source.by_ref().take(ZSTD_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(source);
    Ok(match magic {
        _ if magic.starts_with(GZIP_MAGIC) => Box::new(MultiGzDecoder::new(whole)),
        _ if magic.starts_with(ZSTD_MAGIC) => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}

pub(super) fn is_compressed(file: &File) -> io::Result<bool> {
    let mut reader = BufReader::new(file);
    let start = reader.fill_buf()?;
    Ok(start.starts_with(GZIP_MAGIC) || start.starts_with(ZSTD_MAGIC))
}

impl Cache {
    /// Topmost first. An overlay takes no folder twice, and a lower copy of a layer adds nothing.
    pub(super) fn stack(&self, record: &Record) -> Vec<PathBuf> {
        let mut seen = HashSet::new();
        let distinct = record.layers().iter().rev().filter(|digest| seen.insert(**digest));
        distinct.map(|digest| files_of(&self.layer(digest))).collect()
    }

    /// The layer's size, if `audience` may use the cached copy. Knowing a digest gives no right to
    /// the content, or a manifest that lists a private image's layers would open that image.
    pub(super) fn reusable_layer(&self, digest: &Digest, audience: &Audience) -> Option<u64> {
        let layer = self.layer(digest);
        let has_fetched = |audience: &Audience| layer.join(audience.file_name()).exists();
        (has_fetched(&Audience::Everyone) || has_fetched(audience)).then(|| size_of(&layer))
    }

    /// Checks `blob` against `digest`, unpacks it unless somebody already has, and returns its size.
    pub(super) async fn add_layer(
        &self,
        digest: Digest,
        blob: impl Read + Send + 'static,
        audience: &Audience,
        room: Room,
        scratch: &Scratch,
    ) -> Result<u64> {
        let layer = self.layer(&digest);
        if layer.exists() {
            spawn_blocking(move || verify(digest, blob, io::sink(), room)).await??;
        } else {
            let draft = tempfile::tempdir_in(&scratch.path)?.keep();
            self.unpack(digest, blob, room, &draft).await?;
            if let Err(error) = fs::rename(draft, &layer)
                && error.kind() != ErrorKind::DirectoryNotEmpty
            {
                return Err(error.into());
            }
        }
        File::create(layer.join(audience.file_name()))?;
        Ok(size_of(&layer))
    }

    async fn unpack(
        &self,
        digest: Digest,
        blob: impl Read + Send + 'static,
        room: Room,
        draft: &Path,
    ) -> Result<()> {
        self.jail.hand_over(draft)?;
        let task = Task::UnpackLayer { folder: FILES.into(), limit: room.left() };
        let mut helper = self.start_helper(draft, task)?;
        let pipe = helper.stdin.take().ok_or(io::Error::from(ErrorKind::BrokenPipe))?;
        let pipe = File::from(pipe.into_owned_fd()?);
        let sent = spawn_blocking(move || verify(digest, blob, pipe, room)).await?;
        let printed = jail::printed(helper.wait_with_output().await?);

        // When one side fails so does the other, and only the first has the cause.
        match sent {
            Err(ImageError::Io(error)) if error.kind() == ErrorKind::BrokenPipe => {}
            other => other?,
        }
        let printed = printed.map_err(|error| {
            ImageError::Invalid(format!("cannot unpack the layer {digest}: {error}"))
        })?;
        let size = room.take(serde_json::from_slice(&printed)?)?;
        Ok(fs::write(draft.join(SIZE), size.to_string())?)
    }

    pub(super) fn start_helper(&self, folder: &Path, task: Task) -> io::Result<Child> {
        let mut command = self.jail.command(folder, task)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.kill_on_drop(true).spawn()
    }
}

fn verify(expected: Digest, blob: impl Read, to: impl Write, room: Room) -> Result<()> {
    let mut to = Digesting::new(to);
    room.copy(decompressed(blob)?, &mut to)?;
    if to.finish().1 == expected {
        Ok(())
    } else {
        Err(RegistryError::Corrupt(expected.to_string()).into())
    }
}
