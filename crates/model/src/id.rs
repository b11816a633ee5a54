//! Identifiers. Each is safe as a file name, a Kubernetes label value and a URL segment.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// The longest value of a Kubernetes label.
const MAX_LENGTH: usize = 63;

#[derive(Debug, thiserror::Error)]
#[error(
    "an id is 1 to {MAX_LENGTH} letters, digits, `-`, `_` or `.`, and begins and ends with a letter or digit"
)]
pub struct InvalidId;

fn checked(text: &str) -> Result<Arc<str>, InvalidId> {
    let text = text.trim();
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let valid = text.len() <= MAX_LENGTH
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c));
    if valid { Ok(text.into()) } else { Err(InvalidId) }
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
        #[serde(try_from = "String")]
        #[schema(value_type = String)]
        pub struct $name(Arc<str>);

        impl $name {
            /// 32 hex digits, which suits ROCK's clients and E2B's host names alike.
            pub fn random() -> Self {
                Self::from(rand::random::<[u8; 16]>())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<[u8; 16]> for $name {
            fn from(bytes: [u8; 16]) -> Self {
                Self(hex::encode(bytes).into())
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                checked(text).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id! {
    /// Names one sandbox, in every dialect.
    SandboxId
}

id! {
    /// Names a saved copy of a sandbox.
    SnapshotId
}

id! {
    /// Names one build of a template.
    TemplateId
}

id! {
    /// Identifies the gateways that share one database, so that they leave other deployments'
    /// machines alone.
    DeploymentId
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_trimmed_and_cannot_leave_a_folder() {
        assert_eq!(" job-1.a_b\n".parse::<SandboxId>().unwrap().as_str(), "job-1.a_b");
        for bad in ["", " ", "..", "a/b", "-a", "a-", "é", &"a".repeat(64)] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
    }
}
