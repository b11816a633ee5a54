//! The cache's folder, which a gateway and `sandgate images import` may use at the same time.
//!
//! | Path | |
//! |---|---|
//! | `records/<digest>` | An image's configuration. Its time is the last use; a hard link or a lock keeps it. |
//! | `names/<name>/<audience>` | A symbolic link to the record that a pull found. |
//! | `imported/<name>` | A hard link to a record, since an import cannot be fetched again. |
//! | `layers/<digest>.<mapping>/` | The unpacked `files`, their `size`, and a mark for each audience that has fetched them. |
//! | `scratch/<random>/` | Work in progress, locked by its process. |
//! | `lock` | Shared while a record is taken hold of, exclusive during eviction. |

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{error::Result, record::Record};
use crate::{
    local::{ids, jail::Jail, storage::if_present},
    registry::{Digest, Reference},
};

pub(super) const RECORDS: &str = "records";
pub(super) const NAMES: &str = "names";
pub(super) const LAYERS: &str = "layers";
pub(super) const SCRATCH: &str = "scratch";
const IMPORTED: &str = "imported";
/// The name of the link, in a sandbox's or snapshot's folder of pins, that keeps its image.
pub(super) const PIN: &str = "image";

/// Who may use something that was fetched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Audience {
    Everyone,
    /// One key, or the callers of a gateway that has no keys.
    Owner(Option<String>),
}

impl Audience {
    pub(super) fn file_name(&self) -> String {
        match self {
            Self::Everyone => "everyone".into(),
            Self::Owner(None) => "keyless".into(),
            Self::Owner(Some(key)) => Digest::of(key).hex(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Cache {
    pub folder: Arc<Path>,
    pub jail: Arc<Jail>,
}

/// An image that cannot be evicted while this exists.
pub(super) struct Held {
    pub record: Record,
    id: Digest,
    _lock: File,
}

/// A folder in which the sandboxes' root may write. Eviction removes it if its process does not.
pub(super) struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

impl Cache {
    pub(super) fn open(folder: &Path, jail: Arc<Jail>) -> io::Result<Self> {
        let folder = std::path::absolute(folder)?;
        let user = rustix::process::geteuid().as_raw();
        if let Some(owner) = fs::metadata(&folder).ok().map(|existing| existing.uid())
            && owner != user
        {
            let cause = format!("the image cache belongs to user {owner}; run as that user");
            return Err(io::Error::other(cause));
        }
        // Images hold set-id programs, which no other user of the machine may reach.
        DirBuilder::new().recursive(true).mode(0o700).create(folder.parent().unwrap_or(&folder))?;
        for part in [RECORDS, NAMES, IMPORTED, LAYERS, SCRATCH] {
            fs::create_dir_all(folder.join(part))?;
        }
        Ok(Self { folder: folder.into(), jail })
    }

    /// Runs `work` where it may wait for the disk or a lock.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cache = self.clone();
        spawn_blocking(move || work(&cache)).await?
    }

    pub(super) fn lock(&self, how: fn(&File) -> io::Result<()>) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(self.folder.join("lock"))?;
        how(&file)?;
        Ok(file)
    }

    /// The complete image that `owner` means by `name`, if there is one.
    pub(super) fn find(&self, name: &Reference, owner: &Audience) -> Result<Option<Held>> {
        let _no_eviction = self.lock(File::lock_shared)?;
        let pulled = |audience: &Audience| self.named(NAMES, name).join(audience.file_name());
        for path in [pulled(owner), self.named(IMPORTED, name), pulled(&Audience::Everyone)] {
            let Some(file) = if_present(File::open(path))? else { continue };
            let held = hold(file)?;
            if held.record.layers().iter().all(|layer| self.layer(layer).exists()) {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    /// Records an image before its layers are fetched, which keeps those that are here already.
    pub(super) fn admit(&self, config: &[u8]) -> Result<Held> {
        Record::parse(config)?;
        let _no_eviction = self.lock(File::lock_shared)?;
        let path = self.record(&Digest::of(config));
        let mut draft = NamedTempFile::new_in(self.folder.join(SCRATCH))?;
        draft.write_all(config)?;
        draft.as_file().sync_all()?;
        // Links to an existing record must keep counting.
        if let Err(failure) = draft.persist_noclobber(&path)
            && failure.error.kind() != ErrorKind::AlreadyExists
        {
            return Err(failure.error.into());
        }
        hold(File::open(path)?)
    }

    pub(super) fn name_pulled(
        &self,
        image: &Held,
        name: &Reference,
        audience: &Audience,
        scratch: &Scratch,
    ) -> Result<()> {
        let _no_eviction = self.lock(File::lock_shared)?;
        let (draft, folder) = (scratch.path.join("name"), self.named(NAMES, name));
        symlink(Path::new("../..").join(RECORDS).join(image.id.hex()), &draft)?;
        fs::create_dir_all(&folder)?;
        Ok(fs::rename(draft, folder.join(audience.file_name()))?)
    }

    pub(super) fn name_imported(
        &self,
        image: &Held,
        name: &Reference,
        scratch: &Scratch,
    ) -> io::Result<()> {
        let draft = scratch.path.join("name");
        self.pin(image, &draft)?;
        fs::rename(draft, self.named(IMPORTED, name))
    }

    /// Makes the next start ask the registry what `name` is.
    pub(super) fn forget_pulled(&self, name: &Reference) -> io::Result<()> {
        if_present(fs::remove_dir_all(self.named(NAMES, name))).map(drop)
    }

    /// Returns whether there was such an import.
    pub(super) fn forget_imported(&self, name: &Reference) -> io::Result<bool> {
        Ok(if_present(fs::remove_file(self.named(IMPORTED, name)))?.is_some())
    }

    /// Keeps the image for as long as the file `link` exists.
    pub(super) fn pin(&self, image: &Held, link: &Path) -> io::Result<()> {
        if_present(fs::remove_file(link))?;
        fs::hard_link(self.record(&image.id), link)
    }

    /// Owners on disk depend on the mapping of ids, so a layer unpacked under another is another layer.
    pub(super) fn layer(&self, digest: &Digest) -> PathBuf {
        let mapping = Digest::of(ids::storage_key(self.jail.ids)).hex();
        self.folder.join(LAYERS).join(format!("{}.{mapping:.8}", digest.hex()))
    }

    pub(super) fn scratch(&self) -> Result<Scratch> {
        let _no_eviction = self.lock(File::lock_shared)?;
        Ok(self.scratch_under_lock()?)
    }

    pub(super) fn scratch_under_lock(&self) -> io::Result<Scratch> {
        let path = tempfile::tempdir_in(self.folder.join(SCRATCH))?.keep();
        self.jail.hand_over(&path)?;
        let lock = File::open(&path)?;
        lock.lock()?;
        Ok(Scratch { path, _lock: lock })
    }

    pub(super) async fn discard(&self, scratch: &Scratch) {
        if let Err(error) = self.jail.remove(&scratch.path).await {
            tracing::warn!(%error, "cannot tidy the image cache");
        }
    }

    fn record(&self, id: &Digest) -> PathBuf {
        self.folder.join(RECORDS).join(id.hex())
    }

    fn named(&self, part: &str, name: &Reference) -> PathBuf {
        self.folder.join(part).join(Digest::of(name.whole()).hex())
    }
}

fn hold(mut file: File) -> Result<Held> {
    file.lock_shared()?;
    file.set_modified(SystemTime::now())?;
    let mut config = Vec::new();
    file.read_to_end(&mut config)?;
    Ok(Held { record: Record::parse(&config)?, id: Digest::of(&config), _lock: file })
}
