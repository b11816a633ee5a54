//! Derives a sandbox's health and start progress from its Kubernetes objects.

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
    names::{CONTAINER, WORKSPACE_INIT_CONTAINER},
    sandbox::{STARTED_POD, Sandbox},
};
use crate::Health;

/// A sandbox's objects at one moment. With `resource = "pod"`, `sandbox` is always `None`.
/// Otherwise `pod` is set only if `sandbox` is.
#[derive(Default)]
pub(super) struct PodObservation {
    pub sandbox: Option<Arc<Sandbox>>,
    pub pod: Option<Arc<Pod>>,
}

/// How far a start has progressed. The strings describe the state, mostly in the cluster's words.
#[derive(Debug, PartialEq)]
pub(super) enum StartStage {
    Waiting(String),
    /// No quota or node is available for the pod at the moment.
    NoCapacity(String),
    NoShell(String),
    Failed(String),
    Running(Arc<Pod>),
}

impl PodObservation {
    pub(super) fn is_gone(&self) -> bool {
        self.sandbox.is_none() && self.pod.is_none()
    }

    /// Also true for a pod that was deleted before any of its containers ran. Such a pod uses no
    /// resources, but remains until its image pull ends.
    pub(super) fn is_effectively_gone(&self) -> bool {
        let waits = |it: &ContainerStatus| it.state.as_ref().is_some_and(|it| it.waiting.is_some());
        let abandoned =
            |pod: &Pod| pod.metadata.deletion_timestamp.is_some() && containers(pod).all(waits);
        self.is_gone() || self.pod.as_deref().is_some_and(abandoned)
    }

    /// Suspension is complete only when the pod is gone, because only then can the next pod use the
    /// volume.
    pub(super) fn is_suspended(&self) -> bool {
        self.pod.is_none()
            && self.sandbox.as_ref().is_some_and(|sandbox| sandbox.is_condition_true("Suspended"))
    }

    pub(super) fn health(&self) -> Health {
        let Some(sandbox) = &self.sandbox else {
            return self.pod.as_deref().map_or(Health::Gone, pod_health);
        };
        if sandbox.metadata.deletion_timestamp.is_some() {
            return ended(EndReason::BackendLost, "its Sandbox object was deleted".into());
        }
        if !sandbox.should_run() {
            return Health::Paused;
        }
        let Some(started) = sandbox.annotations().get(STARTED_POD) else { return Health::Starting };
        match self.pod.as_deref().filter(|pod| pod.metadata.uid.as_ref() == Some(started)) {
            Some(pod) => pod_health(pod),
            None => ended(EndReason::BackendLost, "its pod was deleted".into()),
        }
    }

    pub(super) fn stage(&self) -> StartStage {
        let deleted = || StartStage::Failed("it was deleted while it started".into());
        let Some(sandbox) = &self.sandbox else {
            return self.pod.as_ref().map_or_else(deleted, pod_stage);
        };
        if sandbox.metadata.deletion_timestamp.is_some() {
            return deleted();
        }
        let Some(ready) = sandbox.condition("Ready") else {
            return StartStage::Waiting("waiting for the agent-sandbox controller".into());
        };
        let description = describe_status(Some(&ready.reason), Some(&ready.message));
        // When the API server refuses one of the controller's requests, the condition has only the
        // error's text.
        if ready.reason == "ReconcilerError" {
            if client::is_quota_error(&description) {
                return StartStage::NoCapacity(description);
            }
            if contains_any(&description, &["is forbidden", "is invalid", "denied the request"]) {
                return StartStage::Failed(description);
            }
        }
        match self.pod.as_ref().map(pod_stage) {
            Some(StartStage::Running(_)) if ready.status != "True" => {
                StartStage::Waiting(description)
            }
            stage => stage.unwrap_or(StartStage::Waiting(description)),
        }
    }

    pub(super) fn summary(&self) -> String {
        match self.stage() {
            StartStage::Running(_) => "its pod is running".into(),
            StartStage::Waiting(description)
            | StartStage::NoCapacity(description)
            | StartStage::NoShell(description)
            | StartStage::Failed(description) => description,
        }
    }
}

fn pod_health(pod: &Pod) -> Health {
    let status = pod.status.as_ref();
    let reason = status.and_then(|status| status.reason.as_ref());
    let describe_pod =
        || describe_status(reason, status.and_then(|status| status.message.as_ref()));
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
        (Some("Evicted"), ..) => (EndReason::Evicted, describe_pod()),
        (Some("DeadlineExceeded"), ..) => (EndReason::Lifetime, describe_pod()),
        (_, Some(it), _) => {
            (EndReason::Evicted, describe_status(it.reason.as_ref(), it.message.as_ref()))
        }
        (.., Some(exit)) if exit.exit_code == exit_status::MACHINE_OUT_OF_MEMORY => {
            (EndReason::Evicted, crate::MACHINE_OUT_OF_MEMORY.into())
        }
        (.., Some(exit)) if exit_reason(exit) != EndReason::BackendLost || !deleted => {
            (exit_reason(exit), describe_exit(exit))
        }
        _ if deleted => (EndReason::BackendLost, "its pod was deleted".into()),
        _ => (EndReason::BackendLost, describe_pod()),
    };
    let finished = exit.and_then(|exit| exit.finished_at.as_ref());
    let at = finished.and_then(|time| Timestamp::from_second(time.0.as_second()).ok());
    Health::Ended { reason, detail, at }
}

fn exit_reason(exit: &ContainerStateTerminated) -> EndReason {
    match exit.exit_code {
        // The runtime also reports `OOMKilled` if only an earlier command was killed, so check the
        // exit code first.
        exit_status::IDLE => EndReason::Idle,
        exit_status::LIFETIME => EndReason::Lifetime,
        137 if exit.reason.as_deref() == Some("OOMKilled") => EndReason::OutOfMemory,
        _ => EndReason::BackendLost,
    }
}

fn pod_stage(pod: &Arc<Pod>) -> StartStage {
    let mut waiting = None;
    for container in containers(pod) {
        let runs_shell = [CONTAINER, WORKSPACE_INIT_CONTAINER].contains(&container.name.as_str());
        match &container.state {
            Some(ContainerState { terminated: Some(exit), .. }) if exit.exit_code != 0 => {
                let description = describe_exit(exit);
                let no_shell = runs_shell
                    && (exit.exit_code == COMMAND_NOT_FOUND || is_missing_shell(&description));
                return if no_shell {
                    StartStage::NoShell(description)
                } else {
                    StartStage::Failed(description)
                };
            }
            Some(ContainerState { waiting: Some(wait), .. }) => {
                let description = describe_status(wait.reason.as_ref(), wait.message.as_ref());
                if runs_shell && is_missing_shell(&description) {
                    return StartStage::NoShell(description);
                }
                if is_permanent_failure(&description) {
                    return StartStage::Failed(description);
                }
                waiting.get_or_insert(description);
            }
            _ => {}
        }
    }
    let unscheduled = condition(pod, "PodScheduled").filter(|it| it.status == "False");
    let unschedulable = unscheduled.is_some_and(|it| it.reason.as_deref() == Some("Unschedulable"));
    let scheduling = unscheduled.map(|it| describe_status(it.reason.as_ref(), it.message.as_ref()));
    match (pod_health(pod), scheduling) {
        (Health::Running, _) => StartStage::Running(pod.clone()),
        (Health::Ended { detail, .. }, _) => StartStage::Failed(detail),
        // The scheduler also says `Unschedulable` while a volume is being made.
        (_, Some(description)) if unschedulable && !description.contains("unbound") => {
            StartStage::NoCapacity(description)
        }
        (_, description) => {
            StartStage::Waiting(description.or(waiting).unwrap_or_else(|| "Pending".into()))
        }
    }
}

/// Whether the scheduler reports that the pod would fit on no node, even if the node were empty.
pub(super) fn fits_no_node(description: &str) -> bool {
    description.split_once("preemption: ").is_some_and(|(_, reasons)| {
        reasons.split(',').all(|reason| reason.contains("Preemption is not helpful"))
    })
}

/// Whether the runtime says that it cannot run `/bin/sh`. runc puts the path in double quotes,
/// whatever the cause. crun and gVisor do not.
fn is_missing_shell(description: &str) -> bool {
    description.contains("\"/bin/sh\"")
        || (description.contains("/bin/sh") && description.to_lowercase().contains("no such file"))
}

/// Whether a container that waits for this reason will never start. A failed pull counts only if its
/// cause is known to be final, because the kubelet retries it and networks fail in many wordings.
pub(super) fn is_permanent_failure(description: &str) -> bool {
    const FINAL_REASONS: [&str; 4] = [
        "ErrImageNeverPull",
        "InvalidImageName",
        "CreateContainerConfigError",
        "SignatureValidationFailed",
    ];
    // Each has a space or a colon at a place where an image's name cannot.
    const FINAL_PULL_CAUSES: [&str; 25] = [
        // The image does not exist.
        " not found",
        "manifest unknown",
        "name unknown",
        "400 bad request",
        // The login is missing or wrong.
        "401 unauthorized",
        "403 forbidden",
        "unauthorized: ",
        "denied: ",
        "access denied",
        "is denied",
        "authorization failed",
        "authentication required",
        "no basic auth credentials",
        "invalid username/password",
        // The node cannot run the image.
        "no match for platform",
        "no matching manifest",
        "no image found in",
        "media type",
        // The registry's name or certificate is wrong.
        "no such host",
        "x509: ",
        "http response to https client",
        // The name starts with `localhost/`, and the node has no registry.
        "127.0.0.1:443: connect: connection refused",
        "127.0.0.1:80: connect: connection refused",
        "[::1]:443: connect: connection refused",
        "[::1]:80: connect: connection refused",
    ];
    contains_any(description, &FINAL_REASONS)
        || (description.contains("ErrImagePull")
            // containerd says "not found" also when its garbage collector has raced the pull.
            && !description.contains("parent snapshot ")
            && contains_any(&description.to_lowercase(), &FINAL_PULL_CAUSES))
}

/// Lists the containers' statuses. Init containers come first, because the others wait for them.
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

fn describe_exit(exit: &ContainerStateTerminated) -> String {
    format!(
        "{} (exit code {})",
        describe_status(exit.reason.as_ref(), exit.message.as_ref()),
        exit.exit_code
    )
}

pub(super) fn describe_status(reason: Option<&String>, message: Option<&String>) -> String {
    let parts = reason.into_iter().chain(message).map(|part| part.trim());
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
}

fn contains_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

#[cfg(test)]
mod tests;
