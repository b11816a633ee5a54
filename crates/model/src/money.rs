//! Money in integer nano-dollars: E2B charges 4.5 micro-dollars per GiB-second, so micro-dollars are too coarse.

use std::{iter::Sum, ops, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{ByteSize, Resources};

const NANOS_PER_DOLLAR: f64 = 1e9;
const MILLIS_PER_HOUR: i128 = 3_600_000;
/// Low enough that sums of amounts do not overflow an `i64`.
const MAX_DOLLARS: f64 = 1e9;

/// US dollars. In JSON and TOML it is a plain number of dollars.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, utoipa::ToSchema)]
#[schema(value_type = f64)]
pub struct Money(i64);

impl Money {
    pub const fn from_nanos(nanos: i64) -> Self {
        Self(nanos)
    }

    pub const fn nanos(self) -> i64 {
        self.0
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / NANOS_PER_DOLLAR
    }
}

impl ops::Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Money {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Money {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), ops::Add::add)
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.dollars())
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let dollars = f64::deserialize(deserializer)?;
        if !(0.0..=MAX_DOLLARS).contains(&dollars) {
            return Err(de::Error::custom(format_args!("expected 0 to {MAX_DOLLARS} dollars")));
        }
        Ok(Self((dollars * NANOS_PER_DOLLAR).round() as i64))
    }
}

/// A backend's price list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub vcpu_hour: Money,
    pub gib_hour: Money,
    #[serde(default)]
    pub gpu_hour: Money,
}

impl Price {
    /// E2B's list price.
    pub const E2B: Self =
        Self { vcpu_hour: Money(50_400_000), gib_hour: Money(16_200_000), gpu_hour: Money(0) };
    /// OpenCost's default prices, for self-hosted machines.
    pub const SELF_HOSTED: Self = Self {
        vcpu_hour: Money(31_611_000),
        gib_hour: Money(4_237_000),
        gpu_hour: Money(950_000_000),
    };

    pub fn rate(&self, resources: &Resources) -> Rate {
        let cpu = i128::from(self.vcpu_hour.0) * i128::from(resources.millicpus) / 1000;
        let memory = i128::from(self.gib_hour.0) * i128::from(resources.memory.0)
            / i128::from(ByteSize::gib(1).0);
        let gpu = i128::from(self.gpu_hour.0) * i128::from(resources.gpus);
        Rate { per_hour: saturated(cpu + memory + gpu) }
    }
}

/// What one sandbox costs while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rate {
    pub per_hour: Money,
}

impl Rate {
    pub fn cost(self, time: Duration) -> Money {
        saturated(i128::from(self.per_hour.0) * time.as_millis() as i128 / MILLIS_PER_HOUR)
    }
}

fn saturated(nanos: i128) -> Money {
    Money(nanos.try_into().unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_vcpus_and_four_gib_for_100_seconds_at_e2b_prices() {
        let resources =
            Resources { millicpus: 2000, memory: ByteSize::gib(4), ..Resources::default() };
        assert_eq!(Price::E2B.rate(&resources).cost(Duration::from_secs(100)).dollars(), 0.0046);
    }

    #[test]
    fn prices_are_read_exactly_and_never_negative() {
        let price = serde_json::from_str::<Price>(r#"{"vcpu_hour": 0.0504, "gib_hour": 0.0162}"#);
        assert_eq!(price.unwrap(), Price::E2B);
        assert!(serde_json::from_str::<Money>("-1").is_err());
    }
}
