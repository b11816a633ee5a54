//! The data folder and the database.

use std::{
    env, fs,
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{self, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, fallocate};
use sandgate_store::Store;

/// How much of SQLite's write-ahead log is preallocated. A longer log would also need a larger index file.
const WAL_RESERVE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Storage {
    /// Holds the SQLite database, images and local sandboxes [default: ~/.local/share/sandgate]
    #[arg(long, env = "SANDGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A postgres:// URL, also read from DATABASE_URL [default: SQLite in the data folder]
    #[arg(long, env = "SANDGATE_DATABASE_URL", value_name = "URL", hide_env_values = true)]
    database_url: Option<String>,
}

impl Storage {
    /// Where the folder is, whether or not it exists.
    pub(crate) fn data_dir(&self) -> Result<PathBuf> {
        let shared = env::var_os("XDG_DATA_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let shared = shared.or_else(|| Some(env::home_dir()?.join(".local/share")));
        let chosen = self.data_dir.clone().or(shared.map(|dir| dir.join("sandgate")));
        Ok(path::absolute(chosen.context("there is no home folder, so give --data-dir")?)?)
    }

    pub(crate) fn make_data_dir(&self) -> Result<PathBuf> {
        let dir = self.data_dir()?;
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.with_context(|| format!("cannot make the data folder {}", dir.display()))?;
        Ok(dir)
    }

    /// Opens the store. Also returns the database's name for display, without its password.
    pub(crate) async fn open(&self) -> Result<(Store, String)> {
        let given = self.database_url.clone().or_else(|| env::var("DATABASE_URL").ok());
        let (url, name) = match given.as_deref().map(str::trim).filter(|url| !url.is_empty()) {
            Some(url) => (url.to_owned(), without_secrets(url)),
            None => {
                let file = self.make_data_dir()?.join("sandgate.db");
                tokio::spawn(preallocate_wal(file.with_extension("db-wal")));
                (sandgate_store::sqlite_url(&file), file.display().to_string())
            }
        };
        let store =
            Store::open(&url).await.with_context(|| format!("cannot use the database {name}"))?;
        Ok((store, name))
    }

    /// The node name, which identifies this data folder. A host name is not enough: it can change,
    /// and one host may have several data folders.
    pub(crate) fn node(&self) -> Result<String> {
        let host = rustix::system::uname();
        let fresh = format!("{}-{:08x}", host.nodename().to_string_lossy(), rand::random::<u32>());
        self.read_or_create("node", fresh)
    }

    /// The secret is kept outside the database, so that reading the database does not give access
    /// to sandboxes.
    pub(crate) fn token_secret(&self) -> Result<String> {
        let secret =
            self.read_or_create("token-secret", format!("{:032x}", rand::random::<u128>()));
        secret.context("there is nowhere to keep the token secret, so give --token-secret")
    }

    /// Reads a private file in the data folder, first creating it with the text `fresh` if it is missing.
    fn read_or_create(&self, name: &str, fresh: String) -> Result<String> {
        let folder = self.make_data_dir()?;
        let file = folder.join(name);
        let read_or_make = || {
            if !file.exists() {
                let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
                draft.write_all(fresh.as_bytes())?;
                draft.as_file().sync_all()?;
                // If another gateway created the file first, its text is kept.
                draft.persist_noclobber(&file).ok();
            }
            fs::read_to_string(&file)
        };
        let text = read_or_make().with_context(|| format!("cannot use {}", file.display()))?;
        ensure!(!text.trim().is_empty(), "{} is empty; remove it", file.display());
        Ok(text.trim().to_owned())
    }
}

/// Preallocates disk blocks for SQLite's write-ahead log. A local sandbox can fill the disk, and
/// stopping it needs a commit. This repeats because SQLite deletes the log whenever its last
/// connection closes.
async fn preallocate_wal(log: PathBuf) {
    loop {
        // Open only the log. SQLite locks its other files, and closing one here would release those locks.
        if let Ok(log) = fs::File::options().write(true).open(&log) {
            fallocate(log, FallocateFlags::KEEP_SIZE, 0, WAL_RESERVE_BYTES).ok();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn without_secrets(url: &str) -> String {
    let Ok(mut url) = reqwest::Url::parse(url) else { return "at that URL".to_owned() };
    url.set_password(None).ok();
    url.set_query(None);
    url.into()
}
