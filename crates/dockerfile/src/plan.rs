//! What a build has to do. Every variable has been replaced, so equal actions give equal files.

use std::collections::BTreeMap;

use sandgate_model::ImageConfig;
use serde::Serialize;

use crate::Selection;

pub struct Plan {
    /// Each step uses only steps before it. The last one gives the image.
    pub steps: Vec<Step<Action>>,
    pub config: ImageConfig,
    /// The build arguments that no `ARG` declares.
    pub unused_args: Vec<String>,
}

pub struct Step<A> {
    /// What the log and errors call it.
    pub title: String,
    /// `None` if the step changes only the configuration.
    pub work: Option<Work<A>>,
}

pub struct Work<A> {
    pub on: Files,
    /// What its `COPY --from` reads.
    pub from: Option<Files>,
    pub actions: Vec<A>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Files {
    /// No files at all. Only [`Action::Configure`] works on these.
    Empty,
    Image(String),
    /// What the step with this index leaves.
    Step(usize),
}

#[derive(Clone, Serialize)]
pub enum Action {
    /// Makes a folder and its parents, which belong to root.
    MakeFolder(String),
    Run(Run),
    Copy(Copy),
    /// Changes no file, and is always its step's only action.
    Configure(Box<ImageConfig>),
}

#[derive(Clone, Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    /// The content of a file whose path becomes the last argument.
    pub script: Option<String>,
    /// The variables that differ from the base image's.
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub folder: String,
    /// The folders that must exist first, each with the `USER:GROUP` that gets it if it is new.
    pub folders: Vec<(String, String)>,
}

#[derive(Clone, Serialize)]
pub struct Copy {
    pub source: Source,
    /// An absolute path, which ends in a slash if it must be a folder.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

#[derive(Clone, Serialize)]
pub enum Source {
    Context(Selection),
    /// Absolute paths in [`Work::from`], which may have wildcards.
    Patterns(Vec<String>),
}
