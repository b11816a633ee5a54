//! Lengths of time as people write them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Ten years, which is small enough not to overflow any timer or timestamp.
const MAX_SECONDS: f64 = 315_360_000.0;

/// A number of seconds, whole or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(try_from = "f64", into = "f64")]
#[schema(value_type = f64)]
pub struct Seconds(pub Duration);

#[derive(Debug, thiserror::Error)]
#[error("expected 0 to {MAX_SECONDS} seconds")]
pub struct InvalidSeconds;

impl Seconds {
    pub const fn new(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<f64> for Seconds {
    type Error = InvalidSeconds;

    fn try_from(seconds: f64) -> Result<Self, InvalidSeconds> {
        let valid = (0.0..=MAX_SECONDS).contains(&seconds);
        valid.then(|| Self(Duration::from_secs_f64(seconds))).ok_or(InvalidSeconds)
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs_f64()
    }
}

impl From<Seconds> for Duration {
    fn from(seconds: Seconds) -> Self {
        seconds.0
    }
}
