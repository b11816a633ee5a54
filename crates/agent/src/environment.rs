//! The variables that commands get: the image's, then the sandbox's, then the call's own.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rustix::fs::Uid;
use sandgate_link::{
    Refusal,
    calls::{Env, check_env},
};

use crate::account::Account;

pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// By these, OpenMP and the numerical libraries, `nproc`, Go, Python, pytest and joblib choose how
/// many workers to start.
const CPU_COUNT_VARIABLES: [&str; 6] = [
    "OMP_NUM_THREADS",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "PYTEST_XDIST_AUTO_NUM_WORKERS",
    "LOKY_MAX_CPU_COUNT",
    "NUMEXPR_NUM_THREADS",
];

pub(crate) type Variables = BTreeMap<OsString, OsString>;

pub(crate) struct Environment {
    image: Variables,
    image_user: Uid,
    sandbox: Mutex<Env>,
    saved_at: PathBuf,
    /// Set if programs see more CPUs than the sandbox may use.
    cpus: Mutex<Option<u32>>,
}

impl Environment {
    pub(crate) fn load(state_dir: &Path, image_user: &Account) -> Self {
        let saved_at = state_dir.join("env");
        let saved = fs::read(&saved_at).ok().and_then(|bytes| rmp_serde::from_slice(&bytes).ok());
        Self {
            image: std::env::vars_os().collect(),
            image_user: image_user.uid,
            sandbox: Mutex::new(saved.unwrap_or_default()),
            saved_at,
            cpus: Mutex::default(),
        }
    }

    pub(crate) fn extend(&self, more: Env) -> Result<(), Refusal> {
        let mut sandbox = self.sandbox.lock();
        let mut extended = sandbox.clone();
        extended.extend(more);
        check_env(&extended)?;
        if extended != *sandbox {
            let failed = |error| Refusal::cannot("save the sandbox's variables", error);
            self.save(&extended).map_err(failed)?;
            *sandbox = extended;
        }
        Ok(())
    }

    pub(crate) fn fit_to(&self, cpus: u32) {
        let visible = rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count());
        *self.cpus.lock() = (visible > cpus).then_some(cpus);
    }

    fn save(&self, env: &Env) -> io::Result<()> {
        self.saved_at.parent().map(fs::create_dir_all).transpose()?;
        let draft = self.saved_at.with_extension("new");
        let mut options = fs::File::options();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        io::Write::write_all(&mut file, &rmp_serde::to_vec(env).map_err(io::Error::other)?)?;
        fs::rename(draft, &self.saved_at)
    }

    pub(crate) fn for_command(&self, user: &Account, own: &Env) -> Result<Variables, Refusal> {
        let mut variables = self.image.clone();
        if user.uid != self.image_user {
            variables.retain(|name, _| name != "HOME" && name != "USER" && name != "LOGNAME");
        }
        self.complete(variables, user, own)
    }

    /// Of the image's variables only `PATH` stays, since its programs can't be found without it.
    pub(crate) fn without_image(&self, user: &Account, own: &Env) -> Result<Variables, Refusal> {
        let path = self.image.iter().filter(|(name, _)| *name == "PATH");
        self.complete(path.map(|(name, value)| (name.clone(), value.clone())).collect(), user, own)
    }

    fn complete(
        &self,
        mut base: Variables,
        user: &Account,
        own: &Env,
    ) -> Result<Variables, Refusal> {
        check_env(own)?;
        for (name, value) in [("HOME", &*user.home), ("USER", &user.name), ("PATH", DEFAULT_PATH)] {
            base.entry(name.into()).or_insert_with(|| value.into());
        }
        if let Some(cpus) = *self.cpus.lock() {
            for name in CPU_COUNT_VARIABLES {
                base.entry(name.into()).or_insert_with(|| cpus.to_string().into());
            }
        }
        let sandbox = self.sandbox.lock();
        base.extend(sandbox.iter().chain(own).map(|(name, value)| (name.into(), value.into())));
        Ok(base)
    }
}
