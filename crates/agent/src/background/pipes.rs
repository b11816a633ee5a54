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

use super::output_buffer::{CHUNK, OutputBuffer};
use crate::{account::Account, readiness};

const LARGEST_PIPE: usize = 1 << 20;

pub(super) struct Pipes {
    pub input: Option<Arc<PipeEnd>>,
    pub outputs: Vec<(Channel, Arc<PipeEnd>)>,
    pub child_ends: [Option<OwnedFd>; 3],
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
            input: input.map(PipeEnd::new).transpose()?,
            outputs: vec![
                (Channel::Stdout, PipeEnd::new(stdout)?),
                (Channel::Stderr, PipeEnd::new(stderr)?),
            ],
            child_ends: [stdin, Some(stdout_writer), Some(stderr_writer)],
        })
    }

    fn terminal(size: TerminalSize, user: &Account) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let name = pty::ptsname(&master, Vec::new())?;
        let slave = rustix::fs::open(name, flags.into(), Mode::empty())?;
        user.take_ownership(&slave)?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;

        let master = PipeEnd::new(master)?;
        master.resize(size)?;
        Ok(Self {
            input: Some(master.clone()),
            outputs: vec![(Channel::Stdout, master)],
            child_ends: [Some(slave.try_clone()?), Some(slave.try_clone()?), Some(slave)],
        })
    }
}

/// Sets the pipe's mode, because the kernel checks it when a process opens `/dev/stderr` or the
/// like.
fn pipe(mode: u32) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    crate::pipe_mode::set(&reader, mode)?;
    Ok((reader, writer))
}

/// The agent's end of a pipe or terminal.
pub(super) struct PipeEnd(AsyncFd<OwnedFd>);

impl PipeEnd {
    fn new(fd: OwnedFd) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(readiness::register(fd)?)))
    }

    pub(super) async fn write(&self, data: &[u8]) -> io::Result<usize> {
        loop {
            let mut ready = self.0.writable().await?;
            // After a hang-up, a terminal always reports that it is writable, but accepts no more
            // data.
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

    /// Reads until the last writer closes the pipe, so that a child that outlives the process never
    /// blocks.
    pub(super) async fn pump(self: Arc<Self>, channel: Channel, output_buffer: OutputBuffer) {
        loop {
            output_buffer.wait_for_space(channel).await;
            let read = self.0.async_io(Interest::READABLE, |_| self.read(channel, &output_buffer));
            if !matches!(read.await, Ok(1..)) {
                return;
            }
        }
    }

    /// Reads what the process wrote before it ended. The amount is bounded, because a leftover
    /// child may never stop writing.
    pub(super) fn drain(&self, channel: Channel, output_buffer: &OutputBuffer) {
        let mut taken = 0;
        while taken < LARGEST_PIPE
            && let Ok(read @ 1..) = self.read(channel, output_buffer)
        {
            taken += read;
        }
    }

    fn read(&self, channel: Channel, output_buffer: &OutputBuffer) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); CHUNK];
        let (bytes, _) = rustix::io::read(&self.0, &mut buffer)?;
        output_buffer.append(channel, bytes);
        Ok(bytes.len())
    }
}
