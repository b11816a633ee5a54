//! The pipes or the terminal between the agent and a process.

use std::{io, mem::MaybeUninit, os::fd::OwnedFd, sync::Arc};

use rustix::{
    fs::Mode,
    pipe::PipeFlags,
    pty::{self, OpenptFlags},
    termios::{self, InputModes, OptionalActions, Winsize},
};
use sandgate_link::calls::{Channel, Input, TerminalSize};
use tokio::io::{Interest, unix::AsyncFd};

use super::transcript::{CHUNK, Transcript};
use crate::{account::Account, readiness};

const LARGEST_PIPE: usize = 1 << 20;

pub(super) struct Pipes {
    pub input: Option<Arc<End>>,
    pub outputs: Vec<(Channel, Arc<End>)>,
    pub childs_ends: [Option<OwnedFd>; 3],
}

impl Pipes {
    pub(super) fn open(input: Input, user: &Account) -> io::Result<Self> {
        let (stdin, input) = match input {
            Input::Terminal(size) => return Self::terminal(size, user),
            Input::Pipe => pipe(0o644).map(Some)?.unzip(),
            Input::Nothing => (None, None),
        };
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe(0o622)?, pipe(0o622)?);
        Ok(Self {
            input: input.map(End::new).transpose()?,
            outputs: vec![
                (Channel::Stdout, End::new(stdout)?),
                (Channel::Stderr, End::new(stderr)?),
            ],
            childs_ends: [stdin, Some(stdout_writer), Some(stderr_writer)],
        })
    }

    fn terminal(size: TerminalSize, user: &Account) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        pty::unlockpt(&ours)?;
        let name = pty::ptsname(&ours, Vec::new())?;
        let theirs = rustix::fs::open(name, flags.into(), Mode::empty())?;
        user.take(&theirs)?;
        let mut modes = termios::tcgetattr(&theirs)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;

        let ours = End::new(ours)?;
        ours.resize(size)?;
        Ok(Self {
            input: Some(ours.clone()),
            outputs: vec![(Channel::Stdout, ours)],
            childs_ends: [Some(theirs.try_clone()?), Some(theirs.try_clone()?), Some(theirs)],
        })
    }
}

/// Opening `/dev/stderr` checks the pipe's own mode, whoever the process runs as.
fn pipe(mode: u32) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&reader, Mode::from_raw_mode(mode))?;
    Ok((reader, writer))
}

/// The agent's end of a pipe or terminal.
pub(super) struct End(AsyncFd<OwnedFd>);

impl End {
    fn new(fd: OwnedFd) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(readiness::register(fd)?)))
    }

    pub(super) async fn write(&self, data: &[u8]) -> io::Result<usize> {
        loop {
            let mut ready = self.0.writable().await?;
            // A terminal that has hung up stays ready for ever, though it takes no more.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, data)?)) {
                return written;
            }
        }
    }

    pub(super) fn resize(&self, size: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_col: size.columns, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(&self.0, size)?)
    }

    /// Reads until the last writer is gone, so that a child that outlives the process never blocks.
    pub(super) async fn pump(self: Arc<Self>, channel: Channel, transcript: Transcript) {
        loop {
            transcript.room(channel).await;
            let read = self.0.async_io(Interest::READABLE, |_| self.read(channel, &transcript));
            if !matches!(read.await, Ok(1..)) {
                return;
            }
        }
    }

    /// Takes what the process wrote before it ended. A child that never stops writing can't keep us here.
    pub(super) fn drain(&self, channel: Channel, transcript: &Transcript) {
        let mut taken = 0;
        while taken < LARGEST_PIPE
            && let Ok(read @ 1..) = self.read(channel, transcript)
        {
            taken += read;
        }
    }

    fn read(&self, channel: Channel, transcript: &Transcript) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); CHUNK];
        let (bytes, _) = rustix::io::read(&self.0, &mut buffer)?;
        transcript.append(channel, bytes);
        Ok(bytes.len())
    }
}
