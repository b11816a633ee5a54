//! Templates: named images or snapshots to start sandboxes from.

use std::{fmt, str::FromStr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ByteSize, Login, SandboxId, SnapshotId, TemplateId};

const MAX_NAME_LENGTH: usize = 128;

/// One build of a template. A name and tag stand for the newest such build that is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub id: TemplateId,
    /// Template names are scoped to the key that owns them.
    pub owner: Option<String>,
    pub name: String,
    pub tags: Vec<String>,
    pub cpus: Option<f64>,
    pub memory: Option<ByteSize>,
    pub login: Login,
    /// The source sandbox, if the template was saved from a sandbox instead of built.
    pub saved_from: Option<SandboxId>,
    pub build: Build,
    /// Only version 0.1 kept a build's log here.
    pub log: Vec<(Timestamp, String)>,
    pub created_at: Timestamp,
    /// When a build that its caller polls for ended.
    pub finished_at: Option<Timestamp>,
    /// It was built from a Dockerfile, so its name also works wherever an image is named.
    #[serde(default)]
    pub is_image: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Build {
    Waiting,
    /// The gateway that runs the build keeps renewing `lease`.
    Running {
        lease: Timestamp,
    },
    Ready(Contents),
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contents {
    Image(String),
    Snapshot(SnapshotId),
}

impl Template {
    /// A template whose build has not begun.
    pub fn new(
        owner: Option<&str>,
        name: TemplateName,
        more_tags: Vec<String>,
        now: Timestamp,
    ) -> Self {
        let mut tags = Vec::from_iter(name.tag.into_iter().chain(more_tags));
        if tags.is_empty() {
            tags.push(TemplateName::DEFAULT_TAG.into());
        }
        Self {
            id: TemplateId::random(),
            owner: owner.map(String::from),
            name: name.name,
            tags,
            cpus: None,
            memory: None,
            login: Login::default(),
            saved_from: None,
            build: Build::Waiting,
            log: Vec::new(),
            created_at: now,
            finished_at: None,
            is_image: false,
        }
    }

    /// The name with its first tag.
    pub fn full_name(&self) -> String {
        self.tags.first().map_or_else(|| self.name.clone(), |tag| format!("{}:{tag}", self.name))
    }

    /// Whether no tag leads to this build any more, once `other` is ready.
    pub fn is_superseded_by(&self, other: &Self) -> bool {
        (&self.owner, &self.name) == (&other.owner, &other.name)
            && (self.created_at, &self.id) < (other.created_at, &other.id)
            && matches!(other.build, Build::Ready(_))
            && self.tags.iter().all(|tag| other.tags.contains(tag))
    }

    pub fn snapshot(&self) -> Option<&SnapshotId> {
        match &self.build {
            Build::Ready(Contents::Snapshot(id)) => Some(id),
            _ => None,
        }
    }
}

/// `NAME` or `NAME:TAG`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct TemplateName {
    pub name: String,
    pub tag: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "expected NAME or NAME:TAG, each 1 to {MAX_NAME_LENGTH} letters, digits, `-`, `_`, `.` or `/`"
)]
pub struct InvalidTemplateName;

impl TemplateName {
    pub const DEFAULT_TAG: &str = "default";

    pub const LATEST_TAG: &str = "latest";

    /// Reads an image's name as Docker does, so it may have a port and its default tag is `latest`.
    pub fn of_image(reference: &str) -> Result<Self, InvalidTemplateName> {
        let reference = reference.trim();
        let short =
            reference.strip_prefix("docker.io/").map(|it| it.trim_start_matches("library/"));
        let reference = short.unwrap_or(reference);
        let tagged = reference.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (name, tag) = tagged.unwrap_or((reference, Self::LATEST_TAG));
        let checked: Self = format!("{}:{tag}", name.replacen(':', "/", 1)).parse()?;
        Ok(Self { name: name.into(), ..checked })
    }

    pub fn tag_or_default(&self) -> &str {
        self.tag.as_deref().unwrap_or(Self::DEFAULT_TAG)
    }
}

impl FromStr for TemplateName {
    type Err = InvalidTemplateName;

    fn from_str(text: &str) -> Result<Self, InvalidTemplateName> {
        let checked = |part: &str| {
            let valid = (1..=MAX_NAME_LENGTH).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            valid.then(|| part.to_owned()).ok_or(InvalidTemplateName)
        };
        let mut parts = text.trim().splitn(2, ':').map(checked);
        Ok(Self { name: parts.next().ok_or(InvalidTemplateName)??, tag: parts.next().transpose()? })
    }
}

impl TryFrom<String> for TemplateName {
    type Error = InvalidTemplateName;

    fn try_from(text: String) -> Result<Self, InvalidTemplateName> {
        text.parse()
    }
}

impl fmt::Display for TemplateName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.tag_or_default())
    }
}
