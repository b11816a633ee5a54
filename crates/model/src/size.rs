//! Amounts of memory and disk.

use std::{fmt, str::FromStr};

use rust_decimal::{Decimal, prelude::ToPrimitive};
use serde::{Deserialize, Deserializer, Serialize, de};

const UNITS: [&str; 5] = ["", "k", "m", "g", "t"];

/// A number of bytes. Units are binary however they are spelled, as in Docker and ROCK: `8g`, `8G`,
/// `8Gi`, `8 GB` and `8GiB` are the same amount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ByteSize(pub u64);

#[derive(Debug, thiserror::Error)]
#[error("expected a size such as `512Mi` or `8G`")]
pub struct InvalidSize;

impl ByteSize {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    pub fn as_gib(self) -> f64 {
        self.0 as f64 / Self::gib(1).0 as f64
    }
}

impl FromStr for ByteSize {
    type Err = InvalidSize;

    fn from_str(text: &str) -> Result<Self, InvalidSize> {
        let text = text.trim().to_ascii_lowercase();
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = &text[number.len()..];
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let unit = unit.strip_suffix('i').filter(|prefix| !prefix.is_empty()).unwrap_or(unit);
        if number.starts_with('-') {
            return Err(InvalidSize);
        }
        let power = UNITS.iter().position(|known| *known == unit).ok_or(InvalidSize)?;
        let number: Decimal = number.trim_end().parse().map_err(|_| InvalidSize)?;
        let bytes = number
            .checked_mul(Decimal::from(1u64 << (10 * power)))
            .and_then(|bytes| bytes.to_i64());
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or(InvalidSize)
    }
}

/// Uses the largest unit that is exact, spelled as Kubernetes does.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1) {
            power if power == 0 || self.0 == 0 => write!(f, "{}", self.0),
            power => write!(f, "{}{}i", self.0 >> (10 * power), UNITS[power].to_uppercase()),
        }
    }
}

/// Such as `512Mi` or `8G`, or a number of bytes. Units are binary however they are spelled.
#[derive(Deserialize, utoipa::ToSchema)]
#[serde(untagged, expecting = "expected a size such as `512Mi` or `8G`, or a number of bytes")]
enum SizeInput {
    Text(String),
    Bytes(u64),
}

impl utoipa::PartialSchema for ByteSize {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        SizeInput::schema()
    }
}

impl utoipa::ToSchema for ByteSize {}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match SizeInput::deserialize(deserializer)? {
            SizeInput::Bytes(bytes) if i64::try_from(bytes).is_ok() => Ok(Self(bytes)),
            SizeInput::Bytes(_) => Err(de::Error::custom(InvalidSize)),
            SizeInput::Text(text) => text.parse().map_err(de::Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_usual_spelling_is_the_same_amount() {
        for text in ["8g", "8G", "8Gi", "8GB", " 8 GiB ", "8.00g", "8192m", "8589934592"] {
            assert_eq!(text.parse::<ByteSize>().unwrap(), ByteSize::gib(8), "{text}");
        }
        for text in ["lots", "", "g", "-1g", "-0.5", "8x", "8i", "1,5g", "99999999999999t"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
        assert!(serde_json::from_str::<ByteSize>(&u64::MAX.to_string()).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn printing_loses_nothing(count in 0..1u64 << 20, shift in 0..42u32) {
            let size = ByteSize(count << shift);
            prop_assert_eq!(size.to_string().parse::<ByteSize>().unwrap(), size);
        }
    }
}
