use serde_json::{Value, json};

use super::*;
use crate::kubernetes::manifest::manifest;

fn pod(status: Value) -> PodObservation {
    let pod = manifest(json!({"metadata": {"uid": "first"}, "status": status}));
    PodObservation { sandbox: None, pod: Some(Arc::new(pod)) }
}

fn container(state: Value) -> PodObservation {
    pod(json!({"containerStatuses": [{"name": CONTAINER, "state": state}]}))
}

fn running_in_sandbox(started_pod: &str, observed_generation: i64) -> PodObservation {
    let sandbox = manifest(json!({
        "apiVersion": "", "kind": "", "spec": {},
        "metadata": {"generation": 2, "annotations": {STARTED_POD: started_pod}},
        "status": {"conditions": [
            {"type": "Ready", "status": "True", "observedGeneration": observed_generation,
             "lastTransitionTime": "2026-01-01T00:00:00Z"},
        ]},
    }));
    PodObservation { sandbox: Some(Arc::new(sandbox)), ..container(json!({"running": {}})) }
}

fn end_reason(observation: &PodObservation) -> Option<EndReason> {
    match observation.health() {
        Health::Ended { reason, .. } => Some(reason),
        _ => None,
    }
}

#[test]
fn each_ending_has_its_reason() {
    let exit =
        |code, reason| container(json!({"terminated": {"exitCode": code, "reason": reason}}));
    let failed = |reason| pod(json!({"phase": "Failed", "reason": reason}));
    for (observation, reason) in [
        (exit(137, "OOMKilled"), EndReason::OutOfMemory),
        (exit(137, "Error"), EndReason::BackendLost),
        (exit(exit_status::IDLE, "OOMKilled"), EndReason::Idle),
        (exit(exit_status::LIFETIME, "Error"), EndReason::Lifetime),
        (failed("Evicted"), EndReason::Evicted),
        (failed("DeadlineExceeded"), EndReason::Lifetime),
    ] {
        assert_eq!(end_reason(&observation), Some(reason));
    }
}

#[test]
fn a_pull_fails_the_start_unless_its_cause_will_pass() {
    let fails = |reason, message| {
        let observation = container(json!({"waiting": {"reason": reason, "message": message}}));
        matches!(observation.stage(), StartStage::Failed(_))
    };
    assert!(fails("ErrImagePull", "a:1: not found"));
    assert!(fails("ImagePullBackOff", "Back-off pulling image: ErrImagePull: not found"));
    assert!(!fails("ErrImagePull", "pull QPS exceeded"));
    assert!(!fails("ErrImagePull", "parent snapshot sha256:0 does not exist: not found"));
    assert!(!fails("ContainerCreating", ""));
    for cause in [
        "pull access denied, repository does not exist or may require authorization",
        "failed to fetch anonymous token: unexpected status: 401 Unauthorized",
        "reading manifest 1 in example.com/a: manifest unknown",
        "no match for platform in manifest",
        "dial tcp: lookup exmaple.com: no such host",
        "tls: failed to verify certificate: x509: certificate signed by unknown authority",
        "dial tcp 127.0.0.1:443: connect: connection refused",
    ] {
        assert!(fails("ErrImagePull", cause), "{cause}");
    }
    for cause in [
        "net/http: TLS handshake timeout",
        "example.com/unauthorized:1: dial tcp 192.0.2.1:443: i/o timeout",
        "rpc error: code = DeadlineExceeded desc = context deadline exceeded",
        "dial tcp 192.0.2.1:443: connect: connection refused",
        "dial tcp: lookup example.com on 192.0.2.53:53: server misbehaving",
        "unexpected status code: 500 Internal Server Error",
        "429 Too Many Requests",
    ] {
        assert!(!fails("ErrImagePull", cause), "{cause}");
    }
}

#[test]
fn a_missing_shell_is_recognised_in_each_runtimes_words() {
    let no_shell = |message| {
        [
            json!({"terminated": {"exitCode": 128, "reason": "StartError", "message": message}}),
            json!({"waiting": {"reason": "CreateContainerError", "message": message}}),
        ]
        .map(|state| matches!(container(state).stage(), StartStage::NoShell(_)))
    };
    let runc = r#"exec: "/bin/sh": stat /bin/sh: no such file or directory"#;
    let crun = "executable file `/bin/sh` not found in $PATH: No such file or directory";
    let gvisor = "failed to load /bin/sh: no such file or directory";
    for message in [runc, crun, gvisor] {
        assert_eq!(no_shell(message), [true, true], "{message}");
    }
    assert_eq!(no_shell("error mounting /data: no such file or directory"), [false, false]);
}

#[test]
fn a_condition_about_an_earlier_spec_is_not_believed() {
    assert!(matches!(running_in_sandbox("first", 2).stage(), StartStage::Running(_)));
    assert!(matches!(running_in_sandbox("first", 1).stage(), StartStage::Waiting(_)));
}

#[test]
fn a_replacement_pod_is_not_the_sandbox() {
    assert_eq!(running_in_sandbox("first", 2).health(), Health::Running);
    assert_eq!(end_reason(&running_in_sandbox("earlier", 2)), Some(EndReason::BackendLost));
}
