//! Rewriting a JSON record without losing the fields that a newer version has added to it.

use serde::Serialize;
use serde_json::Value;

use crate::Result;

/// The text to store for `after`, given that `before` was parsed from `stored`.
pub(crate) fn rewrite<T: Serialize>(stored: &str, before: &T, after: &T) -> Result<String> {
    if serde_json::to_string(before)? != stored {
        let plain = serde_json::to_value(after)?;
        let mut merged = plain.clone();
        add_unknown(&mut merged, &serde_json::from_str(stored)?, &serde_json::to_value(before)?);
        if merged != plain {
            return Ok(merged.to_string());
        }
    }
    Ok(serde_json::to_string(after)?)
}

/// Adds to `new` the fields of `stored` that are not in `known`, which is what parsing kept of `stored`.
fn add_unknown(new: &mut Value, stored: &Value, known: &Value) {
    match (new, stored, known) {
        (Value::Object(new), Value::Object(stored), Value::Object(known)) => {
            for (name, stored) in stored {
                match (new.get_mut(name), known.get(name)) {
                    (None, None) => drop(new.insert(name.clone(), stored.clone())),
                    (Some(new), Some(known)) => add_unknown(new, stored, known),
                    _ => {}
                }
            }
        }
        // The items of a list are added and removed, but never changed.
        (Value::Array(new), Value::Array(stored), Value::Array(known)) => {
            for item in new {
                if let Some((stored, known)) = stored.iter().zip(known).find(|(_, it)| *it == item)
                {
                    add_unknown(item, stored, known);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_fields_stay_and_known_ones_change() {
        let stored = json!({"a": 1, "gone": 1, "new": 1, "in": {"b": 1, "new": 2}, "list": [{"c": 1}, {"c": 2, "new": 3}]});
        let before = json!({"a": 1, "gone": 1, "in": {"b": 1}, "list": [{"c": 1}, {"c": 2}]});
        let after = json!({"a": 2, "in": {"b": 2}, "list": [{"c": 2}, {"c": 3}]});
        let written = rewrite(&stored.to_string(), &before, &after).unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(&written).unwrap(),
            json!({"a": 2, "new": 1, "in": {"b": 2, "new": 2}, "list": [{"c": 2, "new": 3}, {"c": 3}]})
        );
    }
}
