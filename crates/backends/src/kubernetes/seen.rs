//! What a sandbox's objects say about it.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateTerminated, ContainerStatus, Pod, PodCondition,
};
use kube::ResourceExt;
use sandgate_link::calls::exit_status;
use sandgate_model::EndReason;

use super::{
    client,
    error::COMMAND_NOT_FOUND,
    names::{CONTAINER, SEEDER},
    sandbox::{STARTED_POD, Sandbox},
};
use crate::Health;

/// With `resource = "pod"` there is never a `sandbox`; otherwise never a `pod` without one.
#[derive(Default)]
pub(super) struct Seen {
    pub sandbox: Option<Arc<Sandbox>>,
    pub pod: Option<Arc<Pod>>,
}

/// How far a start has come. Each text is the cluster's own.
#[derive(Debug, PartialEq)]
pub(super) enum Stage {
    Waiting(String),
    /// There is no quota or node for it now.
    Crowded(String),
    NoShell(String),
    Failed(String),
    Running(Arc<Pod>),
}

impl Seen {
    pub(super) fn is_gone(&self) -> bool {
        self.sandbox.is_none() && self.pod.is_none()
    }

    /// A pod that is deleted before anything in it ran holds nothing, but stays until its pull ends.
    pub(super) fn is_as_good_as_gone(&self) -> bool {
        let waits = |it: &ContainerStatus| it.state.as_ref().is_some_and(|it| it.waiting.is_some());
        let abandoned =
            |pod: &Pod| pod.metadata.deletion_timestamp.is_some() && containers(pod).all(waits);
        self.is_gone() || self.pod.as_deref().is_some_and(abandoned)
    }

    /// Not before the pod is gone is the volume free for the next one.
    pub(super) fn is_suspended(&self) -> bool {
        self.pod.is_none() && self.sandbox.as_ref().is_some_and(|sandbox| sandbox.is("Suspended"))
    }

    pub(super) fn health(&self) -> Health {
        let Some(sandbox) = &self.sandbox else {
            return self.pod.as_deref().map_or(Health::Gone, pod_health);
        };
        if sandbox.metadata.deletion_timestamp.is_some() {
            return ended(EndReason::BackendLost, "its Sandbox object was deleted".into());
        }
        if !sandbox.is_meant_to_run() {
            return Health::Paused;
        }
        let Some(started) = sandbox.annotations().get(STARTED_POD) else { return Health::Starting };
        match self.pod.as_deref().filter(|pod| pod.metadata.uid.as_ref() == Some(started)) {
            Some(pod) => pod_health(pod),
            None => ended(EndReason::BackendLost, "its pod was deleted".into()),
        }
    }

    pub(super) fn stage(&self) -> Stage {
        let deleted = || Stage::Failed("it was deleted while it started".into());
        let Some(sandbox) = &self.sandbox else {
            return self.pod.as_ref().map_or_else(deleted, pod_stage);
        };
        if sandbox.metadata.deletion_timestamp.is_some() {
            return deleted();
        }
        let Some(ready) = sandbox.condition("Ready") else {
            return Stage::Waiting("waiting for the agent-sandbox controller".into());
        };
        let said = said(Some(&ready.reason), Some(&ready.message));
        // The controller's refused requests reach us only as text.
        if ready.reason == "ReconcilerError" {
            if client::is_about_quota(&said) {
                return Stage::Crowded(said);
            }
            if mentions(&said, &["is forbidden", "is invalid", "denied the request"]) {
                return Stage::Failed(said);
            }
        }
        match self.pod.as_ref().map(pod_stage) {
            Some(Stage::Running(_)) if ready.status != "True" => Stage::Waiting(said),
            stage => stage.unwrap_or(Stage::Waiting(said)),
        }
    }

    pub(super) fn summary(&self) -> String {
        match self.stage() {
            Stage::Running(_) => "its pod is running".into(),
            Stage::Waiting(said)
            | Stage::Crowded(said)
            | Stage::NoShell(said)
            | Stage::Failed(said) => said,
        }
    }
}

fn pod_health(pod: &Pod) -> Health {
    let status = pod.status.as_ref();
    let reason = status.and_then(|status| status.reason.as_ref());
    let pods_words = || said(reason, status.and_then(|status| status.message.as_ref()));
    let state = containers(pod).find(|it| it.name == CONTAINER).and_then(|it| it.state.as_ref());
    let exit = state.and_then(|state| state.terminated.as_ref());
    let disruption = condition(pod, "DisruptionTarget").filter(|it| it.status == "True");
    let deleted = pod.metadata.deletion_timestamp.is_some();
    let over = matches!(status.and_then(|it| it.phase.as_deref()), Some("Failed" | "Succeeded"));
    if !deleted && !over && exit.is_none() {
        let running = state.is_some_and(|state| state.running.is_some());
        return if running { Health::Running } else { Health::Starting };
    }

    let (reason, detail) = match (reason.map(String::as_str), disruption, exit) {
        (Some("Evicted"), ..) => (EndReason::Evicted, pods_words()),
        (Some("DeadlineExceeded"), ..) => (EndReason::Lifetime, pods_words()),
        (_, Some(it), _) => (EndReason::Evicted, said(it.reason.as_ref(), it.message.as_ref())),
        (.., Some(exit)) if exit.exit_code == exit_status::MACHINE_OUT_OF_MEMORY => {
            (EndReason::Evicted, crate::MACHINE_OUT_OF_MEMORY.into())
        }
        (.., Some(exit)) if exit_reason(exit) != EndReason::BackendLost || !deleted => {
            (exit_reason(exit), exit_words(exit))
        }
        _ if deleted => (EndReason::BackendLost, "its pod was deleted".into()),
        _ => (EndReason::BackendLost, pods_words()),
    };
    let finished = exit.and_then(|exit| exit.finished_at.as_ref());
    let at = finished.and_then(|time| Timestamp::from_second(time.0.as_second()).ok());
    Health::Ended { reason, detail, at }
}

fn exit_reason(exit: &ContainerStateTerminated) -> EndReason {
    match exit.exit_code {
        // The runtime also says `OOMKilled` when only an earlier command was, so the code comes first.
        exit_status::IDLE => EndReason::Idle,
        exit_status::LIFETIME => EndReason::Lifetime,
        137 if exit.reason.as_deref() == Some("OOMKilled") => EndReason::OutOfMemory,
        _ => EndReason::BackendLost,
    }
}

fn pod_stage(pod: &Arc<Pod>) -> Stage {
    let mut waiting = None;
    for container in containers(pod) {
        match &container.state {
            Some(ContainerState { terminated: Some(exit), .. }) if exit.exit_code != 0 => {
                let said = exit_words(exit);
                let ours = [CONTAINER, SEEDER].contains(&container.name.as_str());
                let no_shell =
                    ours && (exit.exit_code == COMMAND_NOT_FOUND || said.contains("\"/bin/sh\""));
                return if no_shell { Stage::NoShell(said) } else { Stage::Failed(said) };
            }
            Some(ContainerState { waiting: Some(wait), .. }) => {
                let said = said(wait.reason.as_ref(), wait.message.as_ref());
                if is_hopeless(&said) {
                    return Stage::Failed(said);
                }
                waiting.get_or_insert(said);
            }
            _ => {}
        }
    }
    let unscheduled = condition(pod, "PodScheduled").filter(|it| it.status == "False");
    let unschedulable = unscheduled.is_some_and(|it| it.reason.as_deref() == Some("Unschedulable"));
    match (pod_health(pod), unscheduled.map(|it| said(it.reason.as_ref(), it.message.as_ref()))) {
        (Health::Running, _) => Stage::Running(pod.clone()),
        (Health::Ended { detail, .. }, _) => Stage::Failed(detail),
        // The scheduler also says `Unschedulable` while a volume is being made.
        (_, Some(said)) if unschedulable && !said.contains("unbound") => Stage::Crowded(said),
        (_, said) => Stage::Waiting(said.or(waiting).unwrap_or_else(|| "Pending".into())),
    }
}

/// Whether the scheduler says of every node that emptying it would not help.
pub(super) fn fits_no_node(said: &str) -> bool {
    said.split_once("preemption: ").is_some_and(|(_, reasons)| {
        reasons.split(',').all(|reason| reason.contains("Preemption is not helpful"))
    })
}

/// Whether a container that waits for this reason will never start.
pub(super) fn is_hopeless(said: &str) -> bool {
    const PASSING: [&str; 7] = [
        "QPS exceeded",
        "Too Many Requests",
        "Bad Gateway",
        "Service Unavailable",
        "Timeout",
        "connection reset",
        "unexpected EOF",
    ];
    const FINAL: [&str; 4] =
        ["ErrImagePull", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"];
    mentions(said, &FINAL) && !mentions(said, &PASSING)
}

/// Init containers first, since the others wait for them.
pub(super) fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists =
        pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    lists.flatten().flatten()
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn ended(reason: EndReason, detail: String) -> Health {
    Health::Ended { reason, detail, at: None }
}

fn exit_words(exit: &ContainerStateTerminated) -> String {
    format!("{} (exit code {})", said(exit.reason.as_ref(), exit.message.as_ref()), exit.exit_code)
}

pub(super) fn said(reason: Option<&String>, message: Option<&String>) -> String {
    let parts = reason.into_iter().chain(message).map(|part| part.trim());
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

fn mentions(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

#[cfg(test)]
mod tests;
