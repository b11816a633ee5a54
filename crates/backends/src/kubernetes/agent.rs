//! Copies the sandbox agent into a pod and makes it PID 1.
//!
//! An init container would double the pod's start time, so PID 1 starts as a shell that waits. An
//! exec streams the executable in and signals the shell, which then replaces itself with the
//! sandbox agent.

use std::{io, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use sandgate_link::calls::exit_status;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};

use super::{
    client,
    error::{COMMAND_NOT_FOUND, StartFailure},
    exec,
    names::CONTAINER,
};
use crate::{AGENT, BackendError, Connection, error::Result};

/// The mount point of an `emptyDir` volume, which any user of any image can write to.
pub(super) const HOME: &str = "/.sandgate";
pub(super) const EXECUTABLE: &str = "/.sandgate/agent";
pub(super) const STATE: &str = "/.sandgate/state";
pub(super) const INIT_CONTAINER: &str = "sandgate-agent";
/// Goes through `/proc`, because the workload may have deleted the executable.
const CONNECT: [&str; 2] = ["/proc/1/exe", "connect"];
/// gVisor refuses an exec access to `/proc/1/exe`.
const CONNECT_ON_GVISOR: [&str; 2] = [EXECUTABLE, "connect"];
/// A command that has neither answered nor failed after this long is taken to have started.
const FIRST_BYTES_WAIT: Duration = Duration::from_secs(5);

/// Tells the waiting shell that the executable has arrived. Processes ignore this signal by default.
/// That matters on gVisor, where an early or late signal with a fatal default would end PID 1.
const WAKE_SIGNAL: &str = "WINCH";
/// The signal that version 0.1 sends, and the only one that its pods wait for.
const OLD_WAKE_SIGNAL: &str = "USR1";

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
        let signals = format!("{WAKE_SIGNAL} {OLD_WAKE_SIGNAL} TERM");
        let stub = format!(
            "PATH=$PATH:/usr/bin:/bin sleep {seconds} & trap \"kill -KILL $!\" {signals}
             [ -x {EXECUTABLE} ] && kill -KILL $!; wait; wait; trap - {signals}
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

/// Opens a stream to the running sandbox agent.
pub(super) async fn connect(pods: &Api<Pod>, pod: &Pod) -> kube::Result<Connection> {
    let name = pod.name_any();
    // A RuntimeClass can have any name, so any pod that has one may be on gVisor.
    if pod.spec.as_ref().is_some_and(|spec| spec.runtime_class_name.is_some()) {
        // The sandbox agent sends its HTTP/2 settings without waiting for the gateway.
        let mut stream = BufReader::new(exec::open(pods, &name, &CONNECT_ON_GVISOR).await?);
        if !matches!(timeout(FIRST_BYTES_WAIT, stream.fill_buf()).await, Ok(Err(_) | Ok([]))) {
            return Ok(Box::new(stream));
        }
    }
    exec::open(pods, &name, &CONNECT).await
}

/// The signal that the pod's shell waits for. A paused `Sandbox` keeps the command that it was
/// created with, so its pod may be of an older version.
fn wake_signal(pod: &Pod) -> &'static str {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut words =
        containers.filter(|it| it.name == CONTAINER).flat_map(|it| &it.command).flatten();
    if words.any(|word| word.contains(WAKE_SIGNAL)) { WAKE_SIGNAL } else { OLD_WAKE_SIGNAL }
}

/// Streams the sandbox agent into the pod and waits until it is PID 1. Safe to repeat.
pub(super) async fn stream_into(pods: &Api<Pod>, pod: &Pod) -> Result<(), StartFailure> {
    // The script reads a fixed number of bytes, because API servers before 1.30 cannot signal the
    // end of the input. It also looks at the name of PID 1, because gVisor hides the executable.
    let script = format!(
        "PATH=$PATH:/usr/bin:/bin part={EXECUTABLE}.$$ size={}
         head -c $size >$part && [ $(wc -c <$part) -eq $size ] && chmod 755 $part || exit
         if [ -e {EXECUTABLE} ]; then rm $part; else mv $part {EXECUTABLE} || exit; fi
         until [ /proc/1/exe -ef {EXECUTABLE} ] || {{ read name </proc/1/comm; [ \"$name\" = agent ]; }}
         do kill -{} 1 || exit; sleep 0.005; done",
        AGENT.len(),
        wake_signal(pod)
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
