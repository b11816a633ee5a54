//! The environment variables of commands. A call's variables override the sandbox's, which override
//! the image's.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
};

use parking_lot::Mutex;
use rustix::fs::Uid;
use sandgate_link::{
    Refusal,
    calls::{Env, check_env},
};

use crate::{account::Account, state_dir::StateDir};

const FILE: &str = "env";
/// More than the largest set of variables that `check_env` accepts, with every name listed twice.
const FILE_SIZE_LIMIT: usize = 4 << 20;

pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// OpenMP, the numerical libraries, `nproc`, Go, Python, pytest and joblib read these variables to
/// decide how many workers to start.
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
    sandbox: Mutex<SandboxVariables>,
    state_dir: StateDir,
    /// The sandbox's CPU limit. It is set only if programs can see more CPUs than that.
    cpus: Mutex<Option<u32>>,
}

/// The variables that the gateway has set for the whole sandbox.
#[derive(Clone, Default, PartialEq)]
struct SandboxVariables {
    values: Env,
    /// The names whose values are the operator's defaults. Callers set all other values.
    defaults: BTreeSet<String>,
}

impl SandboxVariables {
    /// Writes two MessagePack values in a row. Older agents write and read only the first.
    fn encode(&self) -> Vec<u8> {
        let parts = [rmp_serde::to_vec(&self.values), rmp_serde::to_vec(&self.defaults)];
        parts.map(|part| part.expect("strings can always be encoded")).concat()
    }

    /// Rejects variables with which no command could start, since the workload may have written them.
    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let values = rmp_serde::from_read(&mut bytes).ok()?;
        check_env(&values).ok()?;
        let mut defaults: BTreeSet<String> = rmp_serde::from_slice(bytes).unwrap_or_default();
        defaults.retain(|name| values.contains_key(name));
        Some(Self { values, defaults })
    }

    fn set(&mut self, name: String, value: String, is_default: bool) {
        if !is_default {
            self.defaults.remove(&name);
        } else if !self.values.contains_key(&name) {
            self.defaults.insert(name.clone());
        } else if !self.defaults.contains(&name) {
            return;
        }
        self.values.insert(name, value);
    }
}

impl Environment {
    pub(crate) fn load(state_dir: &StateDir, image_user: &Account) -> Self {
        let saved = state_dir.read(FILE, FILE_SIZE_LIMIT);
        let saved = saved.and_then(|bytes| SandboxVariables::decode(&bytes));
        Self {
            image: std::env::vars_os().collect(),
            image_user: image_user.uid,
            sandbox: Mutex::new(saved.unwrap_or_default()),
            state_dir: state_dir.clone(),
            cpus: Mutex::default(),
        }
    }

    /// Adds variables to the sandbox. Those named in `defaults` do not replace a caller's value.
    pub(crate) fn extend(&self, more: Env, defaults: &BTreeSet<String>) -> Result<(), Refusal> {
        let mut sandbox = self.sandbox.lock();
        let mut extended = sandbox.clone();
        for (name, value) in more {
            let is_default = defaults.contains(&name);
            extended.set(name, value, is_default);
        }
        check_env(&extended.values)?;
        if extended != *sandbox {
            let failed = |error| Refusal::cannot("save the sandbox's variables", error);
            self.state_dir.write(FILE, &extended.encode()).map_err(failed)?;
            *sandbox = extended;
        }
        Ok(())
    }

    /// Rewrites the saved variables from memory, and returns those that callers set.
    pub(crate) fn save_again(&self) -> Env {
        let sandbox = self.sandbox.lock();
        let content = sandbox.encode();
        // If the write fails, as on a full disk, the existing file stays only if it is correct.
        let is_saved = !sandbox.values.is_empty()
            && (self.state_dir.write(FILE, &content).is_ok()
                || self.state_dir.read(FILE, content.len()) == Some(content));
        if !is_saved {
            let _ = self.state_dir.remove(FILE);
        }
        let mut callers = sandbox.values.clone();
        callers.retain(|name, _| !sandbox.defaults.contains(name));
        callers
    }

    pub(crate) fn fit_to(&self, cpus: u32) {
        let visible = rustix::thread::sched_getaffinity(None).map_or(0, |set| set.count());
        *self.cpus.lock() = (visible > cpus).then_some(cpus);
    }

    pub(crate) fn for_command(&self, user: &Account, own: &Env) -> Result<Variables, Refusal> {
        let mut variables = self.image.clone();
        if user.uid != self.image_user {
            variables.retain(|name, _| name != "HOME" && name != "USER" && name != "LOGNAME");
        }
        self.complete(variables, user, own)
    }

    /// Leaves out the image's variables except `PATH`, without which the image's programs cannot be
    /// found.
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
        base.extend(
            sandbox.values.iter().chain(own).map(|(name, value)| (name.into(), value.into())),
        );
        Ok(base)
    }
}
