//! The attributes of a sandbox under which its calls are counted.

use sandgate_model::{Sandbox, Tags};
use serde::{Deserialize, Serialize};

use crate::Dimension;

/// What latency can be grouped by, apart from operation and time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Series {
    pub backend: String,
    pub(crate) owner: Option<String>,
    user: Option<String>,
    experiment: Option<String>,
    image: Option<String>,
    labels: sandgate_model::Labels,
}

impl From<&Sandbox> for Series {
    fn from(sandbox: &Sandbox) -> Self {
        let Tags { user, experiment, labels, .. } = sandbox.tags.clone();
        let (backend, owner) = (sandbox.placement.backend.clone(), sandbox.owner.clone());
        Self { backend, owner, user, experiment, image: Some(sandbox.image.clone()), labels }
    }
}

impl Series {
    pub(crate) fn without_details(&self) -> Self {
        Self { image: None, labels: Default::default(), ..self.clone() }
    }

    /// `None` also for operation and time.
    pub(crate) fn value(&self, dimension: &Dimension) -> Option<&str> {
        match dimension {
            Dimension::Backend => Some(&self.backend),
            Dimension::Key => self.owner.as_deref(),
            Dimension::User => self.user.as_deref(),
            Dimension::Experiment => self.experiment.as_deref(),
            Dimension::Image => self.image.as_deref(),
            Dimension::Label(name) => self.labels.get(name).map(String::as_str),
            Dimension::Operation | Dimension::Day | Dimension::Hour => None,
        }
    }

    /// Every dimension for which the series has a value.
    pub(crate) fn values(&self) -> impl Iterator<Item = (Dimension, &str)> {
        use Dimension::{Backend, Experiment, Image, Key, Label, User};
        let labels = self.labels.keys().cloned().map(Label);
        let dimensions = [Image, Backend, Key, User, Experiment].into_iter().chain(labels);
        dimensions.filter_map(|dimension| self.value(&dimension).map(|value| (dimension, value)))
    }
}
