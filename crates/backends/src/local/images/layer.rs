//! Verifies a layer and unpacks it into the cache.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    process::Stdio,
    sync::mpsc,
    thread,
};

use sandgate_archive::decompressed;
use sandgate_jail::Task;
use sandgate_model::ByteSize;
use tokio::{process::Child, task::spawn_blocking};

use super::{
    cache::{Cache, ScratchFolder},
    error::{ImageError, Result},
    record::ImageRecord,
};
use crate::{
    Audience,
    local::{
        jail,
        storage::{FILES, SIZE, size_of},
    },
    registry::{Digest, DigestWriter, RegistryError},
};

const BUFFER_BYTES: usize = 1 << 18;
/// Lets decompression go on while the helper makes a run of small files.
const CHUNKS_AHEAD: usize = 32;

/// Tracks an image's unpacked size against its limit.
#[derive(Clone, Copy)]
pub(super) struct SizeBudget {
    pub limit: ByteSize,
    pub used: u64,
}

impl SizeBudget {
    fn left(self) -> u64 {
        self.limit.0.saturating_sub(self.used)
    }

    /// Returns `bytes` if that many still fit, and an error otherwise.
    pub(super) fn take(self, bytes: u64) -> Result<u64> {
        if bytes <= self.left() { Ok(bytes) } else { Err(ImageError::TooLarge(self.limit)) }
    }

    /// Copies `from` to `to`, and fails as soon as the limit is exceeded.
    pub(super) fn copy(self, from: impl Read, to: &mut impl Write) -> Result<u64> {
        let from = from.take(self.left().saturating_add(1));
        self.take(io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, from), to)?)
    }
}

impl Cache {
    /// The folders of an image's layers, topmost first. Only the top copy of a repeated layer is
    /// listed, because overlayfs rejects duplicates and a lower copy adds nothing.
    pub(super) fn layer_folders(&self, record: &ImageRecord) -> Vec<PathBuf> {
        let mut seen = HashSet::new();
        let distinct = record.layers().iter().rev().filter(|digest| seen.insert(**digest));
        distinct.map(|digest| self.layer(digest).join(FILES)).collect()
    }

    /// Returns the layer's size if `audience` may use the cached copy. Knowing a layer's digest is
    /// not enough, because anyone could then read a private image by listing its layers in a
    /// manifest.
    pub(super) fn reusable_layer(&self, digest: &Digest, audience: &Audience) -> Option<u64> {
        let layer = self.layer(digest);
        let has_fetched = |audience: &Audience| layer.join(audience.file_name()).exists();
        (has_fetched(&Audience::Everyone) || has_fetched(audience)).then(|| size_of(&layer))
    }

    /// Checks `blob` against `digest`, unpacks it unless the layer is already cached, and returns
    /// the layer's size.
    pub(super) async fn add_layer(
        &self,
        digest: Digest,
        blob: impl Read + Send + 'static,
        audience: &Audience,
        budget: SizeBudget,
        scratch: &ScratchFolder,
    ) -> Result<u64> {
        let layer = self.layer(&digest);
        if layer.exists() {
            spawn_blocking(move || verify(digest, blob, io::sink(), budget)).await??;
        } else {
            let draft = tempfile::tempdir_in(&scratch.path)?.keep();
            self.unpack(digest, blob, budget, &draft).await?;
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
        budget: SizeBudget,
        draft: &Path,
    ) -> Result<()> {
        self.jail.chown_to_sandbox_root(draft)?;
        let task = Task::UnpackLayer { folder: FILES.into(), limit: budget.left() };
        let mut helper = self.start_helper(draft, task)?;
        let pipe = helper.stdin.take().ok_or(io::Error::from(ErrorKind::BrokenPipe))?;
        let pipe = File::from(pipe.into_owned_fd()?);
        // A larger pipe only saves switches between the two processes.
        rustix::pipe::fcntl_setpipe_size(&pipe, 2 * BUFFER_BYTES).ok();
        let sent = spawn_blocking(move || verify(digest, blob, pipe, budget)).await?;
        let stdout = jail::stdout_or_error(helper.wait_with_output().await?);

        // If either the sender or the helper fails, so does the other. A broken pipe means that the
        // helper failed first and has the real cause.
        match sent {
            Err(ImageError::Io(error)) if error.kind() == ErrorKind::BrokenPipe => {}
            other => other?,
        }
        let stdout = stdout.map_err(|error| {
            ImageError::Invalid(format!("cannot unpack the layer {digest}: {error}"))
        })?;
        let size = budget.take(serde_json::from_slice(&stdout)?)?;
        Ok(fs::write(draft.join(SIZE), size.to_string())?)
    }

    pub(super) fn start_helper(&self, folder: &Path, task: Task) -> io::Result<Child> {
        let mut command = self.jail.command(folder, task)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.kill_on_drop(true).spawn()
    }
}

/// Decompresses on this thread, and hashes and writes on another, since each takes most of a core.
fn verify(
    expected: Digest,
    blob: impl Read,
    to: impl Write + Send,
    budget: SizeBudget,
) -> Result<()> {
    let (sender, chunks) = mpsc::sync_channel::<Vec<u8>>(CHUNKS_AHEAD);
    let (read, written) = thread::scope(|scope| {
        let writer = scope.spawn(move || {
            let mut to = DigestWriter::new(to);
            chunks.into_iter().try_for_each(|chunk| to.write_all(&chunk)).map(|()| to.finish().1)
        });
        let read = || budget.copy(decompressed(blob)?, &mut ChunkSender(sender));
        (read(), writer.join().expect("writing does not panic"))
    });
    // If the writer fails, so does the reader, with a broken pipe.
    let digest = written?;
    read?;
    if digest == expected {
        Ok(())
    } else {
        Err(RegistryError::Corrupt(expected.to_string()).into())
    }
}

struct ChunkSender(mpsc::SyncSender<Vec<u8>>);

impl Write for ChunkSender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes.into()).map(|()| bytes.len()).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
