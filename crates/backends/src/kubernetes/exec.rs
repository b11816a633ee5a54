//! Runs a process in a pod, and exposes its input and output as a byte stream.
//!
//! kube's `AttachedProcess` sends 4 KiB at a time and stops reading while it writes, so this module
//! implements the exec protocol itself. Each WebSocket message is a channel number followed by
//! data.

use std::{future::ready, io};

use bytes::{Buf, Bytes};
use futures::{SinkExt, Stream, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource,
    api::AttachParams,
    core::{Request, Status},
};
use sandgate_link::websocket;

use super::names::CONTAINER;
use crate::Connection;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const MAX_STDERR: usize = 1024;

/// The process failed, or could not be started.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ExecFailure {
    message: String,
    exit_code: Option<i32>,
}

/// The process's exit code, if `error` came from reading the stream of a process that failed.
pub(super) fn exit_code(error: &io::Error) -> Option<i32> {
    error.get_ref()?.downcast_ref::<ExecFailure>()?.exit_code
}

/// Starts `command` in the pod. Reading the stream ends without an error only if the process exits
/// with 0.
pub(super) async fn open(pods: &Api<Pod>, pod: &str, command: &[&str]) -> kube::Result<Connection> {
    let params = AttachParams::default().container(CONTAINER).stdin(true);
    let request = Request::new(Pod::url_path(&(), pods.namespace()))
        .exec(pod, command.iter().copied(), &params)
        .map_err(kube::Error::BuildRequest)?;
    let socket = Client::from(pods.clone()).connect(request).await?.into_stream();
    let (sink, frames) = websocket::messages(socket);
    let stdin = sink.with(|bytes: Bytes| ready(Ok([&[STDIN], &bytes[..]].concat().into())));
    Ok(Box::new(websocket::join(Box::pin(stdout(frames)), stdin)))
}

fn stdout(
    frames: impl Stream<Item = io::Result<Bytes>> + Unpin,
) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold((frames, Vec::new()), |(mut frames, mut stderr)| async move {
        while let Some(mut frame) = frames.try_next().await? {
            match frame.try_get_u8() {
                _ if frame.is_empty() => {}
                Ok(STDOUT) => return Ok(Some((frame, (frames, stderr)))),
                Ok(STDERR) => stderr.extend(frame.into_iter().take(MAX_STDERR - stderr.len())),
                Ok(STATUS) => return exit_result(&frame, &stderr).map(|()| None),
                _ => {}
            }
        }
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the exec stream was cut"))
    })
}

fn exit_result(status: &[u8], stderr: &[u8]) -> io::Result<()> {
    let status: Status = serde_json::from_slice(status)?;
    if status.is_success() {
        return Ok(());
    }
    let description = format!("{} {}", status.message, String::from_utf8_lossy(stderr));
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    let exit_code = causes
        .find(|cause| cause.reason == "ExitCode")
        .and_then(|cause| cause.message.parse().ok());
    Err(io::Error::other(ExecFailure { message: description.trim_end().into(), exit_code }))
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    async fn read(frames: &[&'static str]) -> io::Result<Vec<Bytes>> {
        stdout(stream::iter(frames).map(|frame| Ok(Bytes::from(*frame)))).try_collect().await
    }

    #[tokio::test]
    async fn only_a_status_of_success_ends_the_output_cleanly() {
        let success = "\x03{\"status\":\"Success\"}";
        let output = read(&["\x01", "\x03", "\x01a", "\x02noise", "\x01b", success]).await;
        assert_eq!(output.unwrap(), ["a", "b"]);

        let failure = "\x03{\"status\":\"Failure\",\"message\":\"exit code 1\"}";
        let error = read(&["\x02no room\n", failure]).await.unwrap_err();
        assert_eq!(error.to_string(), "exit code 1 no room");
        for last in ["\x01cut short", "\x03{}", "\x03{"] {
            assert!(read(&[last]).await.is_err(), "{last:?}");
        }
    }

    #[tokio::test]
    async fn the_exit_code_comes_from_the_status_and_not_from_the_output() {
        let failure = "\x03{\"status\":\"Failure\",\"reason\":\"NonZeroExitCode\",\
            \"details\":{\"causes\":[{\"reason\":\"ExitCode\",\"message\":\"2\"}]}}";
        let frames = stream::iter(["\x02exit code 127", failure]).map(|frame| Ok(frame.into()));
        let mut output = tokio_util::io::StreamReader::new(Box::pin(stdout(frames)));
        let error = tokio::io::copy(&mut output, &mut tokio::io::sink()).await.unwrap_err();
        assert_eq!(exit_code(&error), Some(2));
    }
}
