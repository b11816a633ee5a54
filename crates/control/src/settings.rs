//! The operator's defaults and limits: the `[sandboxes]` table of the configuration.

use sandgate_link::calls::Env;
use sandgate_model::{ByteSize, Seconds};
use serde::Deserialize;

use crate::{Error, Result, StartRequest, request::check_env};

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
        StartRequest::default().spec(None, self)?;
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
