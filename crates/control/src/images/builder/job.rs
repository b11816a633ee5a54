//! What the builder is asked to do.

use std::{collections::HashMap, sync::Arc};

use sandgate_dockerfile::{Context, Files, Step, Work};
use sandgate_model::ImageConfig;
use serde::Serialize;
use tokio_util::task::TaskTracker;

use crate::{
    auth::Caller, backends::ConfiguredBackend, images::recipe::RecipePart, scheduler::StartRequest,
};

pub(in crate::images) struct Job {
    pub caller: Caller,
    /// All steps run here.
    pub backend: Arc<ConfiguredBackend>,
    /// The size, network and tags of each step's sandbox.
    pub sandbox: StartRequest,
    /// The images that the steps name.
    pub bases: HashMap<String, Base>,
    /// The last one has work, and gives the result.
    pub steps: Vec<Step<Action>>,
    /// The index of the first step that runs even if it is cached.
    pub fresh_from: Option<usize>,
    /// Work that must end before the build does, such as stopping its sandboxes.
    pub background: TaskTracker,
}

pub(in crate::images) struct Base {
    /// Starts exactly the content that `id` stands for, as far as the backend can promise that.
    pub request: StartRequest,
    pub id: String,
    pub config: ImageConfig,
    pub is_portable: bool,
}

/// Serialises as all that decides what it does to the files.
#[derive(Serialize)]
pub(in crate::images) enum Action {
    Dockerfile(sandgate_dockerfile::Action, #[serde(skip)] Arc<Context>),
    Recipe(RecipePart),
}

impl Job {
    pub(in crate::images) fn new(
        caller: &Caller,
        backend: Arc<ConfiguredBackend>,
        sandbox: StartRequest,
    ) -> Self {
        let (bases, steps, fresh_from, background) = Default::default();
        Self { caller: caller.clone(), backend, sandbox, bases, steps, fresh_from, background }
    }

    pub(in crate::images) fn set_steps<A>(
        &mut self,
        steps: Vec<Step<A>>,
        wrap: impl Fn(A) -> Action,
    ) {
        let work = |Work { on, from, actions }: Work<A>| Work {
            on,
            from,
            actions: actions.into_iter().map(&wrap).collect(),
        };
        self.steps =
            steps.into_iter().map(|it| Step { title: it.title, work: it.work.map(work) }).collect();
    }

    pub(super) fn is_fresh(&self, index: usize) -> bool {
        self.fresh_from.is_some_and(|first| index >= first)
    }

    /// The steps whose results a step reads.
    pub(super) fn earlier_steps(&self, index: usize) -> impl Iterator<Item = usize> {
        self.inputs(index).filter_map(|files| match files {
            Files::Step(earlier) => Some(*earlier),
            Files::Empty | Files::Image(_) => None,
        })
    }

    /// The files that a step reads.
    pub(super) fn inputs(&self, index: usize) -> impl Iterator<Item = &Files> {
        self.steps[index].work.iter().flat_map(|work| [&work.on].into_iter().chain(&work.from))
    }
}
