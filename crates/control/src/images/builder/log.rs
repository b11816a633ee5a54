//! A build's log, and running a command so that its output goes there.

use std::{convert::Infallible, time::Duration};

use futures::TryStreamExt;
use sandgate_backends::Progress;
use sandgate_link::calls::{
    Channel, Ending, Input, Offsets, OutputEvent, ProcessSpec, ReadOutput, Selector,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{
    Error, Result,
    lifecycle::show_progress,
    sandbox::{Command, Handle},
};

/// For one command, and for the pull of one image.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(3600);
/// A longer line of output is split.
const MAX_LINE_BYTES: usize = 8 << 10;
const BUFFERED_LINES: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub kind: LineKind,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LineKind {
    /// An instruction, before its output.
    Step,
    /// From the gateway, such as that a step is cached.
    Note,
    Output,
}

/// A build waits while the reader of its log is behind.
pub(in crate::images) struct Log(mpsc::Sender<LogLine>);

impl Log {
    pub(in crate::images) fn new() -> (Self, mpsc::Receiver<LogLine>) {
        let (sender, lines) = mpsc::channel(BUFFERED_LINES);
        (Self(sender), lines)
    }

    pub(in crate::images) async fn write(&self, kind: LineKind, text: impl Into<String>) {
        self.0.send(LogLine { kind, text: text.into() }).await.ok();
    }

    /// Notes what a backend is waiting for. A note is lost if the log's reader is behind.
    pub(super) async fn follow(&self, progress: &Progress) -> Infallible {
        let note = |text: &str| {
            self.0.try_send(LogLine { kind: LineKind::Note, text: text.into() }).ok();
        };
        show_progress(progress, Duration::from_secs(1), note).await
    }

    async fn output(&self, line: &[u8]) {
        self.write(LineKind::Output, String::from_utf8_lossy(line).trim_end_matches(['\r', '\n']))
            .await;
    }
}

pub(in crate::images) async fn run_command(
    handle: &Handle,
    command: Command,
    log: &Log,
) -> Result<()> {
    let Command { program, cwd, env, user, .. } = command;
    let spec = ProcessSpec {
        program,
        cwd,
        env,
        user,
        tag: None,
        input: Input::Nothing,
        timeout: Some(TIME_LIMIT),
    };
    let process = Selector::Id(handle.start_process(spec, true, None).await?.id);
    let read = ReadOutput { process, from: Some(Offsets::default()), follow: true };
    let (mut events, mut unfinished) =
        (handle.read_output(read).await?.1, [Vec::new(), Vec::new()]);
    while let Some(event) = events.try_next().await? {
        let (channel, data) = match event {
            OutputEvent::Data { channel, data, .. } => (channel, data),
            OutputEvent::Exit(exit) => {
                for line in unfinished.iter().filter(|line| !line.is_empty()) {
                    log.output(line).await;
                }
                return check_ending(exit.ending);
            }
        };
        let line = &mut unfinished[usize::from(channel == Channel::Stderr)];
        for piece in
            data.split_inclusive(|byte| *byte == b'\n').flat_map(|it| it.chunks(MAX_LINE_BYTES))
        {
            line.extend(piece);
            if line.ends_with(b"\n") || line.len() >= MAX_LINE_BYTES {
                log.output(&std::mem::take(line)).await;
            }
        }
    }
    Err(Error::OutcomeUnknown("the command's output broke off".into()))
}

pub(in crate::images) fn check_ending(ending: Ending) -> Result<()> {
    Err(Error::BuildFailed(match ending {
        Ending::Exited(0) => return Ok(()),
        Ending::Exited(status) => format!("exited with status {status}"),
        Ending::OutOfMemory => "ran out of memory; give the build more".into(),
        Ending::OutOfDisk => "ran out of disk".into(),
        Ending::Timeout => "took longer than an hour".into(),
        Ending::Signaled(_) | Ending::SyntaxError => "was killed".into(),
    }))
}
