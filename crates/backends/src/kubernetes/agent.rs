//! How the agent gets into a pod and becomes its PID 1.
//!
//! An init container doubles a pod's start time, so PID 1 begins as a shell that waits. An exec
//! streams the agent in and wakes the shell, which becomes the agent.

use std::{io, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use sandgate_link::calls::exit_status;
use tokio::io::AsyncWriteExt;

use super::{
    client,
    error::{COMMAND_NOT_FOUND, StartFailure},
    exec,
};
use crate::{AGENT, BackendError, error::Result};

/// A volume of the pod's own, which any user of any image can write.
pub(super) const HOME: &str = "/.sandgate";
pub(super) const EXECUTABLE: &str = "/.sandgate/agent";
pub(super) const STATE: &str = "/.sandgate/state";
pub(super) const COPIER: &str = "sandgate-agent";
pub(super) const CONNECT: [&str; 2] = ["/proc/1/exe", "connect"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery<'a> {
    Streamed,
    /// An init container of this image copies it in.
    FromImage(&'a str),
}

impl Delivery<'_> {
    /// The container's command. It ends by itself if no gateway has turned up after `deadline`.
    pub(super) fn command(self, deadline: Duration) -> Vec<String> {
        let seconds = deadline.as_secs().max(1);
        let serve = format!("{EXECUTABLE} serve --state-dir {STATE} --deadline {seconds}");
        if self != Self::Streamed {
            return serve.split(' ').map(str::to_owned).collect();
        }
        // The trap kills the timer, so a signal that comes before `wait` is not missed.
        let stub = format!(
            "PATH=$PATH:/usr/bin:/bin sleep {seconds} & trap \"kill -KILL $!\" USR1 TERM
             [ -x {EXECUTABLE} ] && kill -KILL $!; wait; wait; trap - USR1 TERM
             [ -x {EXECUTABLE} ] && exec {serve}; exit {}",
            exit_status::IDLE
        );
        vec!["/bin/sh".into(), "-c".into(), stub]
    }
}

pub(super) fn is_streamed(pod: &Pod) -> bool {
    let mut init = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    !init.any(|container| container.name == COPIER)
}

/// Streams the agent in and waits until it is PID 1. Safe to repeat.
pub(super) async fn stream_into(pods: &Api<Pod>, pod: &Pod) -> Result<(), StartFailure> {
    // The length frames the input, since servers before 1.30 cannot pass on its end.
    let script = format!(
        "PATH=$PATH:/usr/bin:/bin part={EXECUTABLE}.$$ size={}
         head -c $size >$part && [ $(wc -c <$part) -eq $size ] && chmod 755 $part || exit
         if [ -e {EXECUTABLE} ]; then rm $part; else mv $part {EXECUTABLE} || exit; fi
         until [ /proc/1/exe -ef {EXECUTABLE} ]; do kill -USR1 1 || exit; sleep 0.005; done",
        AGENT.len()
    );
    let stream = exec::open(pods, &pod.name_any(), &["/bin/sh", "-c", &script])
        .await
        .map_err(client::refusal)?;
    let (mut output, mut input) = tokio::io::split(stream);
    // If sending fails, the output says why.
    let send = async {
        for chunk in AGENT.chunks(256 << 10) {
            input.write_all(chunk).await?;
        }
        input.flush().await
    };
    let finish = async { tokio::io::copy(&mut output, &mut tokio::io::sink()).await };
    let outcome: io::Result<u64> = tokio::select! {
        outcome = finish => outcome,
        never = async { send.await.ok(); std::future::pending().await } => never,
    };
    outcome.map(drop).map_err(|error| {
        let message = format!("cannot copy the agent into the pod: {error}");
        match exec::exit_code(&error) {
            Some(COMMAND_NOT_FOUND) => StartFailure::NoShell(message),
            _ => BackendError::retryable(message).into(),
        }
    })
}
