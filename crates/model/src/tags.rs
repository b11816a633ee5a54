//! What callers say about a sandbox, to find it and its cost later.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_LABELS: usize = 64;
const MAX_TEXT_BYTES: usize = 1024;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tags {
    pub user: Option<String>,
    pub experiment: Option<String>,
    pub namespace: Option<String>,
    pub labels: Labels,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidTag {
    #[error("{0}: longer than {MAX_TEXT_BYTES} bytes")]
    TooLong(&'static str),
    #[error("{0}: holds a NUL character")]
    Nul(&'static str),
    #[error("labels: more than {MAX_LABELS}")]
    TooManyLabels,
}

impl Tags {
    /// Merges these tags with `base`. Where both have a value, these tags win.
    pub fn over(self, base: Self) -> Self {
        Self {
            user: self.user.or(base.user),
            experiment: self.experiment.or(base.experiment),
            namespace: self.namespace.or(base.namespace),
            labels: base.labels.into_iter().chain(self.labels).collect(),
        }
    }

    pub fn check(&self) -> Result<(), InvalidTag> {
        if self.labels.len() > MAX_LABELS {
            return Err(InvalidTag::TooManyLabels);
        }
        let named = [
            ("user", &self.user),
            ("experiment", &self.experiment),
            ("namespace", &self.namespace),
        ];
        let named = named.into_iter().filter_map(|(field, text)| Some((field, text.as_ref()?)));
        let labels = self.labels.keys().chain(self.labels.values()).map(|text| ("labels", text));
        named.chain(labels).try_for_each(|(field, text)| check_text(field, text))
    }
}

/// Rejects text that a database could not index or store.
pub fn check_text(field: &'static str, text: &str) -> Result<(), InvalidTag> {
    if text.len() > MAX_TEXT_BYTES {
        Err(InvalidTag::TooLong(field))
    } else if text.contains('\0') {
        Err(InvalidTag::Nul(field))
    } else {
        Ok(())
    }
}
