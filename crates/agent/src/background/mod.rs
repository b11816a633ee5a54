//! Background processes, which keep running after the call that started them has returned.

mod output_buffer;
mod pipes;
mod table;

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant, SystemTime},
};

use futures::StreamExt;
use rustix::process::Signal;
use sandgate_link::{
    Payload, Refusal, RefusalKind,
    calls::{
        Channel, Ending, Exit, Input, ListProcesses, Process, ProcessSpec, Program, ReadOutput,
        ResizeTerminal, Selector, SignalProcess, StartProcess, WaitProcess, WriteInput,
    },
    records,
};
pub(crate) use table::ProcessTable;
use tokio::{sync::Mutex, time::timeout};

use self::{
    output_buffer::OutputBuffer,
    pipes::{PipeEnd, Pipes},
};
use crate::{
    dedup::{self, Deduplicator},
    launcher::Launcher,
    process::{Child, SpawnError},
    random::random,
};

const TAG_LIMIT: usize = 256;
const DESCRIPTION_LIMIT: usize = 16 << 10;
/// How long a write waits for a process that is not reading its input.
const INPUT_TIMEOUT: Duration = Duration::from_secs(60);

struct Job {
    id: String,
    spec: ProcessSpec,
    started_at: SystemTime,
    /// `None` if the program could not be started.
    child: Option<Child>,
    /// The lock is fair, so writes reach the process in the order in which they arrived.
    input: Mutex<Option<Arc<PipeEnd>>>,
    /// This is separate from `input`, so that a blocked write does not delay a resize.
    terminal: Weak<PipeEnd>,
    output_buffer: OutputBuffer,
    /// The refusal to send in place of the exit status, if the machine ran short of a resource. It
    /// is set before the exit is recorded.
    withheld: OnceLock<Refusal>,
}

impl Job {
    fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(|child| child.pid.as_raw_pid().cast_unsigned())
    }

    fn describe(&self) -> Result<Process, Refusal> {
        if let Some(refusal) = self.withheld.get() {
            return Err(refusal.clone());
        }
        Ok(Process {
            id: self.id.clone(),
            pid: self.pid(),
            spec: self.spec.clone(),
            started_at: self.started_at,
            exit: self.output_buffer.exit(),
            written: self.output_buffer.written(),
        })
    }

    fn ended_error(&self) -> Refusal {
        Refusal::new(RefusalKind::NotFound, format!("process {} has ended", self.id))
    }

    async fn write(&self, mut data: &[u8], close: bool) -> Result<(), Refusal> {
        let (mut input, length) = (self.input.lock().await, data.len());
        while !data.is_empty() {
            let end = input.as_ref().ok_or_else(|| Refusal::invalid("its input is closed"))?;
            let written = timeout(INPUT_TIMEOUT, end.write(data)).await;
            let Ok(Ok(written)) = written else {
                let taken = length - data.len();
                let message =
                    format!("the process stopped reading after {taken} of {length} bytes");
                return Err(Refusal::new(RefusalKind::Conflict, message));
            };
            data = &data[written..];
        }
        input.take_if(|_| close);
        Ok(())
    }
}

pub(crate) async fn start(
    table: &'static ProcessTable,
    launcher: &'static Launcher,
    dedup: &'static Deduplicator,
    call: StartProcess,
) -> Result<Process, Refusal> {
    let fingerprint = dedup::fingerprint(&call.spec);
    let begin = || launch(table, launcher, call.spec, call.await_reader).map(|id| async { Ok(id) });
    let id = dedup.run_once(call.once, fingerprint, begin).await?;
    let job = table.find(&Selector::Id(id)).map_err(|_| {
        Refusal::new(RefusalKind::OutcomeUnknown, "the process ran, and is no longer remembered")
    })?;
    job.describe()
}

fn launch(
    table: &'static ProcessTable,
    launcher: &'static Launcher,
    spec: ProcessSpec,
    await_reader: bool,
) -> Result<String, Refusal> {
    if spec.tag.as_ref().is_some_and(|tag| tag.len() > TAG_LIMIT) {
        return Err(Refusal::invalid(format!("a tag can have {TAG_LIMIT} bytes at most")));
    }
    table.check_capacity()?;
    let (started, baseline) = (Instant::now(), launcher.limits.baseline());
    let (cwd, user) = (spec.cwd.as_deref(), spec.user.as_deref());
    let Pipes { input, outputs, child_ends } =
        Pipes::open(spec.input, &*launcher.workspace.account(user)?)
            .map_err(|error| Refusal::cannot("make the process's pipes or terminal", error))?;
    let stdio = child_ends.each_ref().map(|end| end.as_ref().map(AsFd::as_fd));

    let output_buffer = OutputBuffer::new(await_reader);
    let (child, script) = match launcher.start(&spec.program, cwd, &spec.env, user, stdio) {
        Ok((child, script)) => (Ok(child), script),
        Err(SpawnError::Refused(refusal)) => return Err(refusal),
        Err(SpawnError::Command { status, message }) => {
            let channel = outputs.last().map_or(Channel::Stderr, |(channel, _)| *channel);
            output_buffer.append(channel, (message + "\n").as_bytes());
            (Err(status), None)
        }
    };
    let job = Arc::new(Job {
        id: format!("{:016x}", random()),
        spec: truncate_spec(spec),
        started_at: SystemTime::now(),
        child: child.clone().ok(),
        terminal: input.as_ref().map(Arc::downgrade).unwrap_or_default(),
        input: Mutex::new(input),
        output_buffer,
        withheld: OnceLock::new(),
    });
    table.add(job.clone());
    for (channel, end) in &outputs {
        tokio::spawn(end.clone().pump(*channel, job.output_buffer.clone()));
    }

    let id = job.id.clone();
    tokio::spawn(async move {
        let ending = match child {
            Ok(child) => launcher.wait(&child, job.spec.timeout).await,
            Err(status) => Ending::Exited(status),
        };
        for (channel, end) in outputs {
            end.drain(channel, &job.output_buffer);
        }
        let classified = launcher.limits.classify_ending(ending, baseline);
        let ending = classified.map_err(|refusal| job.withheld.set(refusal)).unwrap_or(ending);
        job.output_buffer.finish(Exit { ending, duration: started.elapsed() });
        table.mark_ended(&job);
        drop((script, job.input.lock().await.take()));
    });
    Ok(id)
}

/// Shortens a large spec. A script can have any length, but the list of processes must stay small.
fn truncate_spec(mut spec: ProcessSpec) -> ProcessSpec {
    if rmp_serde::to_vec(&spec).is_ok_and(|bytes| bytes.len() <= DESCRIPTION_LIMIT) {
        return spec;
    }
    let text = match spec.program {
        Program::Script(text) => text,
        Program::Argv(argv) => argv.join(" "),
    };
    let start = |text: &str| text[..text.floor_char_boundary(DESCRIPTION_LIMIT / 4)].to_owned();
    spec.program = Program::Script(start(&text));
    spec.cwd = spec.cwd.as_deref().map(start);
    spec.env.clear();
    spec
}

pub(crate) async fn wait(table: &ProcessTable, call: WaitProcess) -> Result<Process, Refusal> {
    let job = table.find(&call.process)?;
    if !call.wait.is_zero() {
        let _ = timeout(call.wait, job.output_buffer.finished()).await;
    }
    job.describe()
}

pub(crate) async fn list(table: &ProcessTable, _: ListProcesses) -> Result<Vec<Process>, Refusal> {
    Ok(table.all().iter().filter_map(|job| job.describe().ok()).collect())
}

pub(crate) async fn read_output(
    table: &ProcessTable,
    call: ReadOutput,
    _: Payload,
) -> Result<(Process, Option<Payload>), Refusal> {
    let job = table.find(&call.process)?;
    let process = job.describe()?;
    let (from, written) = (call.from.unwrap_or(process.written), process.written);
    if Channel::BOTH.into_iter().any(|channel| from[channel] > written[channel]) {
        return Err(Refusal::invalid(format!(
            "the offset is past the output, which has {} bytes on stdout and {} on stderr",
            written.stdout, written.stderr
        )));
    }
    let until = (!call.follow && process.exit.is_none()).then_some(written);
    // When the stream fails, the gateway repeats the call and receives the refusal.
    let events = job.output_buffer.read(from, until).map(move |event| match job.withheld.get() {
        Some(refusal) => Err(io::Error::other(refusal.clone())),
        None => Ok(event),
    });
    Ok((process, Some(records::encode(events))))
}

pub(crate) async fn write_input(
    table: &ProcessTable,
    dedup: &'static Deduplicator,
    call: WriteInput,
) -> Result<(), Refusal> {
    let fingerprint = dedup::fingerprint((call.process.to_string(), &call.data, call.close));
    let begin = || {
        let job = table.find(&call.process)?;
        match job.spec.input {
            Input::Nothing => {
                return Err(Refusal::invalid("the process was started without input"));
            }
            Input::Terminal(_) if call.close => {
                return Err(Refusal::invalid("a terminal can't be closed: send it byte 4"));
            }
            _ => {}
        }
        // A failed write may have delivered some of the data, so that result must be stored too.
        Ok(async move {
            tokio::select! {
                biased;
                written = job.write(&call.data, call.close) => {
                    let has_ended = job.output_buffer.exit().is_some();
                    Ok(written.map_err(|refusal| if has_ended { job.ended_error() } else { refusal }))
                }
                () = job.output_buffer.finished() => Ok(Err(job.ended_error())),
            }
        })
    };
    dedup.run_once(call.once, fingerprint, begin).await?
}

pub(crate) async fn resize(table: &ProcessTable, call: ResizeTerminal) -> Result<(), Refusal> {
    let job = table.find(&call.process)?;
    if !matches!(job.spec.input, Input::Terminal(_)) {
        return Err(Refusal::invalid("the process has no terminal"));
    }
    let terminal = job.terminal.upgrade().ok_or_else(|| job.ended_error())?;
    terminal.resize(call.size).map_err(|error| Refusal::cannot("resize the terminal", error))
}

pub(crate) async fn signal(
    table: &ProcessTable,
    dedup: &'static Deduplicator,
    call: SignalProcess,
) -> Result<bool, Refusal> {
    let signal = Signal::from_named_raw(call.signal)
        .ok_or_else(|| Refusal::invalid(format!("there is no signal {}", call.signal)))?;
    let begin = || {
        let job = table.find(&call.process)?;
        Ok(async move {
            let Some(child) = &job.child else { return Ok(false) };
            let was_running = !child.has_ended();
            if signal == Signal::KILL {
                child.kill_all().await;
            } else {
                child.signal_group(signal);
            }
            Ok(was_running)
        })
    };
    let fingerprint = dedup::fingerprint((call.process.to_string(), call.signal));
    dedup.run_once(call.once, fingerprint, begin).await
}
