//! Runs commands that are not part of a session.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::Instant,
};

use bytes::Bytes;
use sandgate_link::{
    Refusal,
    calls::{Ending, Execute, Outcome},
};
use tokio::{io::AsyncWriteExt, net::unix::pipe};

use crate::{
    dedup::{self, Deduplicator},
    launcher::Launcher,
    output::capture,
    process::SpawnError,
};

pub(crate) async fn execute(
    launcher: &'static Launcher,
    dedup: &'static Deduplicator,
    call: Execute,
) -> Result<Outcome, Refusal> {
    let fingerprint =
        dedup::fingerprint((&call.program, &call.cwd, &call.env, &call.user, &call.stdin));
    dedup.run_once(call.once, fingerprint, move || Ok(run(launcher, call))).await
}

async fn run(launcher: &Launcher, call: Execute) -> Result<Outcome, Refusal> {
    let (started, baseline) = (Instant::now(), launcher.limits.baseline());
    let failed = |error| Refusal::cannot("make the command's pipes", error);
    let (mut output, writers) = capture(call.output_cap).map_err(failed)?;
    let (stdin, feeding) = call.stdin.map(feed).transpose().map_err(failed)?.unzip();

    let stdio =
        [stdin.as_ref().map(AsFd::as_fd), Some(writers[0].as_fd()), Some(writers[1].as_fd())];
    let (cwd, user) = (call.cwd.as_deref(), call.user.as_deref());
    let (child, _script) = match launcher.start(&call.program, cwd, &call.env, user, stdio) {
        Ok(started) => started,
        Err(SpawnError::Refused(refusal)) => return Err(refusal),
        Err(SpawnError::Command { status, mut message }) => {
            launcher.limits.exit_on_machine_oom();
            message.truncate(message.floor_char_boundary(8 << 10));
            let outcome = output.into_outcome(Ending::Exited(status), started.elapsed());
            return Ok(Outcome { stderr: (message + "\n").into(), ..outcome });
        }
    };
    drop((stdin, writers));

    let ending = output.collect_while(launcher.wait(&child, call.timeout)).await;
    drop(feeding);
    Ok(output.into_outcome(launcher.limits.classify_ending(ending, baseline)?, started.elapsed()))
}

/// Returns a pipe from which `input` can be read, and a guard. Dropping the guard stops the
/// writing.
fn feed(input: Bytes) -> io::Result<(OwnedFd, impl Sized)> {
    let (mut writer, reader) = pipe::pipe()?;
    let reader = reader.into_blocking_fd()?;
    crate::pipe_mode::set(&reader, 0o644)?;
    let task = tokio::spawn(async move { writer.write_all(&input).await });
    Ok((reader, tokio_util::task::AbortOnDropHandle::new(task)))
}
