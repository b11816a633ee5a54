//! Copies the sandbox agent into a pod and makes it PID 1.
//!
//! An init container would double the pod's start time, so PID 1 starts as a shell that waits. An
//! exec streams the executable in and signals the shell, which then replaces itself with the
//! sandbox agent.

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

/// The mount point of an `emptyDir` volume, which any user of any image can write to.
pub(super) const HOME: &str = "/.sandgate";
pub(super) const EXECUTABLE: &str = "/.sandgate/agent";
pub(super) const STATE: &str = "/.sandgate/state";
pub(super) const INIT_CONTAINER: &str = "sandgate-agent";
pub(super) const CONNECT: [&str; 2] = ["/proc/1/exe", "connect"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery<'a> {
    Streamed,
    /// An init container that runs this image copies the sandbox agent in.
    FromImage(&'a str),
}

impl Delivery<'_> {
    /// The container's command. It exits if no gateway has connected within `deadline`.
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
    !init.any(|container| container.name == INIT_CONTAINER)
}

/// Streams the sandbox agent into the pod and waits until it is PID 1. Safe to repeat.
pub(super) async fn stream_into(pods: &Api<Pod>, pod: &Pod) -> Result<(), StartFailure> {
    // The script reads a fixed number of bytes, because API servers before 1.30 cannot signal the
    // end of the input.
    let script = format!(
        "PATH=$PATH:/usr/bin:/bin part={EXECUTABLE}.$$ size={}
         head -c $size >$part && [ $(wc -c <$part) -eq $size ] && chmod 755 $part || exit
         if [ -e {EXECUTABLE} ]; then rm $part; else mv $part {EXECUTABLE} || exit; fi
         until [ /proc/1/exe -ef {EXECUTABLE} ]; do kill -USR1 1 || exit; sleep 0.005; done",
        AGENT.len()
    );
    let stream = exec::open(pods, &pod.name_any(), &["/bin/sh", "-c", &script])
        .await
        .map_err(client::classify_error)?;
    let (mut output, mut input) = tokio::io::split(stream);
    // An error in sending is ignored, because reading the output then reports the cause.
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
