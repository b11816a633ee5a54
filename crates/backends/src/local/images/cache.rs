//! The cache's folder, which a gateway and `sandgate images import` may use at the same time.
//!
//! | Path | |
//! |---|---|
//! | `records/<digest>` | An image's configuration. Its modification time is the last use. A hard link or a lock prevents its eviction. |
//! | `names/<name>/<audience>` | A symbolic link to the record that a pull found. Each pull links its tag and its `repository@digest`. |
//! | `imported/<name>` | A hard link to a record, since an import cannot be fetched again. |
//! | `labels/<name>` | The text of a name, for lists. In paths, a name is its digest. |
//! | `layers/<digest>.<mapping>/` | The unpacked `files`, their `size`, and a marker file for each audience that has fetched them. |
//! | `scratch/<random>/` | Work in progress, locked by its process. |
//! | `lock` | Held shared while a record is being locked, and exclusively during eviction. |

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

use super::{error::Result, record::ImageRecord};
use crate::{
    Audience,
    local::{ids, jail::Jail, storage::if_present},
    registry::{Digest, Reference},
};

pub(super) const RECORDS: &str = "records";
pub(super) const NAMES: &str = "names";
pub(super) const LAYERS: &str = "layers";
pub(super) const SCRATCH: &str = "scratch";
pub(super) const IMPORTED: &str = "imported";
pub(super) const LABELS: &str = "labels";
/// The name of the hard link that pins an image, in a sandbox's or snapshot's `pins` folder.
pub(super) const PIN: &str = "image";

impl Audience {
    pub(super) fn file_name(&self) -> String {
        match self {
            Self::Everyone => "everyone".into(),
            Self::Owner(None) => "keyless".into(),
            Self::Owner(Some(key)) => Digest::of(key).hex(),
            Self::OperatorLogin(id) => format!("login-{}", Digest::of(id).hex()),
        }
    }
}

#[derive(Clone)]
pub(super) struct Cache {
    pub folder: Arc<Path>,
    pub jail: Arc<Jail>,
}

/// An image that cannot be evicted while this value exists.
pub(super) struct LockedImage {
    pub record: ImageRecord,
    pub id: Digest,
    _lock: File,
}

/// A temporary folder that the sandboxes' root user may write to. If the process that created the
/// folder does not remove it, the next eviction does.
pub(super) struct ScratchFolder {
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
        // Images contain setuid programs, which other users of the machine must not be able to run.
        DirBuilder::new().recursive(true).mode(0o700).create(folder.parent().unwrap_or(&folder))?;
        for part in [RECORDS, NAMES, IMPORTED, LABELS, LAYERS, SCRATCH] {
            fs::create_dir_all(folder.join(part))?;
        }
        Ok(Self { folder: folder.into(), jail })
    }

    /// Runs `work` on a blocking thread, where it may wait for the disk or for a lock.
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

    /// Finds the image that `name` refers to for `owner`, if all of its layers are in the cache.
    /// `audience` is the audience that a pull by this caller would have.
    pub(super) fn find(
        &self,
        name: &Reference,
        owner: &Audience,
        audience: &Audience,
    ) -> Result<Option<LockedImage>> {
        let pulled = |audience| self.pulled_path(name, audience);
        let found = self.first_complete([
            pulled(owner),
            self.name_path(IMPORTED, name),
            pulled(audience),
            pulled(&Audience::Everyone),
        ])?;
        Ok(found.inspect(|_| self.label(name)))
    }

    /// Like [`Self::find`], but only finds an image that was pulled for exactly this audience.
    pub(super) fn find_pulled(
        &self,
        name: &Reference,
        audience: &Audience,
    ) -> Result<Option<LockedImage>> {
        self.first_complete([self.pulled_path(name, audience)])
    }

    fn first_complete(
        &self,
        records: impl IntoIterator<Item = PathBuf>,
    ) -> Result<Option<LockedImage>> {
        let _no_eviction = self.lock(File::lock_shared)?;
        for path in records {
            let Some(file) = if_present(File::open(path))? else { continue };
            let locked = lock_record(file)?;
            if locked.record.layers().iter().all(|layer| self.layer(layer).exists()) {
                return Ok(Some(locked));
            }
        }
        Ok(None)
    }

    /// Stores an image's record. This comes before its layers are fetched, so that layers already
    /// in the cache are not evicted in the meantime.
    pub(super) fn add_record(&self, config: &[u8]) -> Result<LockedImage> {
        ImageRecord::parse(config)?;
        let _no_eviction = self.lock(File::lock_shared)?;
        let path = self.record(&Digest::of(config));
        let mut draft = NamedTempFile::new_in(self.folder.join(SCRATCH))?;
        draft.write_all(config)?;
        draft.as_file().sync_all()?;
        // Never replace an existing record, because its link count tracks the image's users.
        if let Err(failure) = draft.persist_noclobber(&path)
            && failure.error.kind() != ErrorKind::AlreadyExists
        {
            return Err(failure.error.into());
        }
        lock_record(File::open(path)?)
    }

    pub(super) fn link_pulled_name(
        &self,
        image: &LockedImage,
        name: &Reference,
        audience: &Audience,
        scratch: &ScratchFolder,
    ) -> Result<()> {
        let _no_eviction = self.lock(File::lock_shared)?;
        let (draft, folder) = (scratch.path.join("name"), self.name_path(NAMES, name));
        symlink(Path::new("../..").join(RECORDS).join(image.id.hex()), &draft)?;
        fs::create_dir_all(&folder)?;
        self.label(name);
        Ok(fs::rename(draft, folder.join(audience.file_name()))?)
    }

    pub(super) fn link_imported_name(
        &self,
        image: &LockedImage,
        name: &Reference,
        scratch: &ScratchFolder,
    ) -> io::Result<()> {
        let draft = scratch.path.join("name");
        self.pin(image, &draft)?;
        self.label(name);
        fs::rename(draft, self.name_path(IMPORTED, name))
    }

    /// Forgets which image `name` refers to, so that the next start asks the registry again.
    pub(super) fn forget_pulled(&self, name: &Reference) -> io::Result<()> {
        if_present(fs::remove_dir_all(self.name_path(NAMES, name))).map(drop)
    }

    /// Returns whether there was such an import.
    pub(super) fn forget_imported(&self, name: &Reference) -> io::Result<bool> {
        Ok(if_present(fs::remove_file(self.name_path(IMPORTED, name)))?.is_some())
    }

    /// Keeps the image for as long as the file `link` exists.
    pub(super) fn pin(&self, image: &LockedImage, link: &Path) -> io::Result<()> {
        if_present(fs::remove_file(link))?;
        fs::hard_link(self.record(&image.id), link)
    }

    /// The folder of a layer. File owners on disk depend on the id mapping, so each mapping has its
    /// own copy of the layer.
    pub(super) fn layer(&self, digest: &Digest) -> PathBuf {
        let mapping = Digest::of(ids::storage_key(self.jail.ids)).hex();
        self.folder.join(LAYERS).join(format!("{}.{mapping:.8}", digest.hex()))
    }

    pub(super) fn scratch(&self) -> Result<ScratchFolder> {
        let _no_eviction = self.lock(File::lock_shared)?;
        Ok(self.scratch_under_lock()?)
    }

    pub(super) fn scratch_under_lock(&self) -> io::Result<ScratchFolder> {
        let path = tempfile::tempdir_in(self.folder.join(SCRATCH))?.keep();
        self.jail.chown_to_sandbox_root(&path)?;
        let lock = File::open(&path)?;
        lock.lock()?;
        Ok(ScratchFolder { path, _lock: lock })
    }

    pub(super) async fn discard(&self, scratch: &ScratchFolder) {
        if let Err(error) = self.jail.remove(&scratch.path).await {
            tracing::warn!(%error, "cannot tidy the image cache");
        }
    }

    /// An image works without its label, so a failure is ignored.
    fn label(&self, name: &Reference) {
        let path = self.name_path(LABELS, name);
        if !path.exists() {
            fs::write(path, name.whole()).ok();
        }
    }

    fn record(&self, id: &Digest) -> PathBuf {
        self.folder.join(RECORDS).join(id.hex())
    }

    fn pulled_path(&self, name: &Reference, audience: &Audience) -> PathBuf {
        self.name_path(NAMES, name).join(audience.file_name())
    }

    fn name_path(&self, part: &str, name: &Reference) -> PathBuf {
        self.folder.join(part).join(Digest::of(name.whole()).hex())
    }
}

fn lock_record(mut file: File) -> Result<LockedImage> {
    file.lock_shared()?;
    file.set_modified(SystemTime::now())?;
    let mut config = Vec::new();
    file.read_to_end(&mut config)?;
    Ok(LockedImage { record: ImageRecord::parse(&config)?, id: Digest::of(&config), _lock: file })
}
