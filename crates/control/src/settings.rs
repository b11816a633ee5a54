//! The operator's defaults and limits: the `[sandboxes]` and `[builds]` tables of the configuration.

use sandgate_link::calls::{self, Configure, Env};
use sandgate_model::{ByteSize, Sandbox, Seconds, lifecycle::Limits};
use serde::Deserialize;

use crate::{Error, Result, now};

const MIN_CPUS: f64 = 0.01;
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
const MIN_OUTPUT: ByteSize = ByteSize(4 << 10);
const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// For a start that does not say.
    pub cpus: f64,
    pub memory: ByteSize,
    pub idle_timeout_s: Seconds,
    pub startup_timeout_s: Seconds,
    /// Variables for every sandbox, under the caller's own.
    pub env: Env,

    /// A start that asks for more is refused.
    pub max_cpus: f64,
    pub max_memory: ByteSize,
    /// A start that asks for more gets this.
    pub max_idle_timeout_s: Seconds,
    pub max_lifetime_s: Seconds,
    /// How long a paused sandbox, or the files of a stopped one, may be kept.
    pub retention_s: Seconds,
    /// Of each stream of one command.
    pub max_output: ByteSize,

    /// How long a call waits for a broken link to come back.
    pub outage_timeout_s: Seconds,
    /// How long past its limits a sandbox waits for a gateway before it ends itself.
    pub grace_s: Seconds,
    /// How long the row of a single call is kept. Percentiles and cost stay for good.
    pub operation_retention_s: Seconds,
}

impl Settings {
    /// Refuses values that would fail every start or cut every command's output, such as a size without its unit.
    pub fn check(&self) -> Result<()> {
        self.checked_memory(self.memory)?;
        self.to_millicpus("cpus", self.cpus)?;
        check_env(&self.env)?;
        for (key, time) in [
            ("idle_timeout_s", self.idle_timeout_s),
            ("startup_timeout_s", self.startup_timeout_s),
            ("max_idle_timeout_s", self.max_idle_timeout_s),
            ("max_lifetime_s", self.max_lifetime_s),
        ] {
            if time.0.is_zero() {
                return Err(Error::invalid(key, "must be above zero"));
            }
        }
        if self.max_output < MIN_OUTPUT {
            return Err(Error::invalid(
                "max_output",
                format_args!("expected at least {MIN_OUTPUT}, with a unit"),
            ));
        }
        Ok(())
    }

    pub(crate) fn checked_memory(&self, memory: ByteSize) -> Result<ByteSize> {
        let (most, got) = (self.max_memory, memory.0);
        (MIN_MEMORY..=most).contains(&memory).then_some(memory).ok_or_else(|| {
            let range = format!("{MIN_MEMORY} to {most} (max_memory)");
            Error::invalid("memory", format!("expected {range}, with a unit; got {got} bytes"))
        })
    }

    pub(crate) fn to_millicpus(&self, field: &str, cpus: f64) -> Result<u32> {
        let most = self.max_cpus;
        let millicpus = (MIN_CPUS..=most).contains(&cpus).then(|| (cpus * 1000.0).round() as u32);
        millicpus.ok_or_else(|| {
            Error::invalid(field, format!("expected {MIN_CPUS} to {most} (max_cpus)"))
        })
    }

    pub(crate) fn lifecycle_limits(&self) -> Limits {
        Limits { max_idle_timeout: self.max_idle_timeout_s.0, retention: self.retention_s.0 }
    }

    /// Tells a sandbox's agent its limits. For a new sandbox, `env` has the caller's variables.
    pub(crate) fn configure(&self, sandbox: &Sandbox, env: Option<&Env>) -> Configure {
        let size = &sandbox.spec.resources;
        let is_default = |(name, _): &(&String, _)| env.is_some_and(|env| !env.contains_key(*name));
        let defaults = self.env.iter().filter(is_default);
        let variables = defaults.clone().chain(env.into_iter().flatten());
        Configure {
            env: variables.map(|(name, value)| (name.clone(), value.clone())).collect(),
            defaults: defaults.map(|(name, _)| name.clone()).collect(),
            idle_timeout: sandbox.spec.idle_timeout,
            lifetime_left: sandbox.lifetime_left(now()),
            grace: self.grace_s.0,
            cpus: Some(size.whole_cpus()),
            memory_bytes: Some(size.memory.0),
            disk_bytes: size.disk.map(|disk| disk.0),
        }
    }
}

pub(crate) fn check_env(env: &Env) -> Result<()> {
    calls::check_env(env).map_err(|refusal| Error::Invalid(refusal.message))
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cpus: 1.0,
            memory: ByteSize::gib(2),
            idle_timeout_s: Seconds::new(600),
            startup_timeout_s: Seconds::new(600),
            env: Env::new(),
            max_cpus: 16.0,
            max_memory: ByteSize::gib(64),
            max_idle_timeout_s: Seconds::new(DAY),
            max_lifetime_s: Seconds::new(DAY),
            retention_s: Seconds::new(7 * DAY),
            max_output: ByteSize::mib(16),
            outage_timeout_s: Seconds::new(240),
            grace_s: Seconds::new(60),
            operation_retention_s: Seconds::new(7 * DAY),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BuildSettings {
    /// Uncompressed, with what `ADD` downloads. It also limits what one `COPY --from` copies.
    pub max_context: ByteSize,
    /// For each key.
    pub cache_size: ByteSize,
    /// How long a cached step is kept after its last use.
    pub cache_retention_s: Seconds,
    /// The hosts that `ADD` may download from although they are not on the internet.
    pub private_hosts: Vec<String>,
}

impl BuildSettings {
    pub fn check(&self) -> Result<()> {
        for (key, size) in [("max_context", self.max_context), ("cache_size", self.cache_size)] {
            if size < ByteSize::mib(1) {
                return Err(Error::invalid(key, "expected at least 1Mi, with a unit"));
            }
        }
        Ok(())
    }
}

impl Default for BuildSettings {
    fn default() -> Self {
        Self {
            max_context: ByteSize::gib(8),
            cache_size: ByteSize::gib(20),
            cache_retention_s: Seconds::new(7 * DAY),
            private_hosts: Vec::new(),
        }
    }
}
