//! Short hashes of values, for ids and for recognising a repeated request.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use sha2::{Digest, Sha256};

pub(crate) fn digest(value: &impl Serialize) -> [u8; 16] {
    let hash = Sha256::digest(serde_json::to_vec(value).unwrap_or_default());
    std::array::from_fn(|index| hash[index])
}

/// A digest that stays the same when `T` gains fields. A field that has its default value is left out,
/// unless it is one of the `original` fields.
pub(crate) fn stable_digest<T: Serialize + Default>(value: &T, original: &[&str]) -> [u8; 16] {
    let (value, default) = (to_raw_value(value), to_raw_value(&T::default()));
    digest(&value.and_then(|value| without_defaults(&value, &default?, original)).ok())
}

fn without_defaults(
    value: &RawValue,
    default: &RawValue,
    original: &[&str],
) -> serde_json::Result<Box<RawValue>> {
    let fields =
        |json: &RawValue| serde_json::from_str::<IndexMap<String, Box<RawValue>>>(json.get());
    let (Ok(mut fields), Ok(defaults)) = (fields(value), fields(default)) else {
        return Ok(value.to_owned());
    };
    for (name, default) in defaults {
        let Some(field) = fields.get_mut(&name) else { continue };
        if field.get() == default.get() && !original.contains(&name.as_str()) {
            fields.shift_remove(&name);
        } else {
            *field = without_defaults(field, &default, original)?;
        }
    }
    to_raw_value(&fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default, Serialize)]
    struct Request<T> {
        old: T,
        new: bool,
    }

    #[test]
    fn a_new_field_counts_only_when_it_is_set() {
        let of =
            |new| stable_digest(&Request { old: Request { old: 0, new }, new: false }, &["old"]);
        assert_eq!(of(false), digest(&serde_json::json!({"old": {"old": 0}})));
        assert_ne!(of(true), of(false));
    }
}
