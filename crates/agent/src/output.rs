//! Collects what a command writes.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use rustix::{fs::OFlags, pipe::PipeFlags};
use sandgate_link::calls::{Ending, Outcome};
use tokio::net::unix::pipe::Receiver;

use crate::buffers::{self, Reservation};

/// The head and the tail of a stream may each grow to this size, even when the memory budget is
/// used up.
const MIN_BUFFER_BYTES: usize = 64 << 10;

/// Creates a pipe for a command's output. Returns the non-blocking read end and the write end.
pub(crate) fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((reader, writer))
}

/// Creates the pipes for a command's stdout and stderr. Returns their collector and their write
/// ends.
pub(crate) fn capture(cap: usize) -> io::Result<(Output, [OwnedFd; 2])> {
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe()?, pipe()?);
    let output = Output {
        stdout: OutputPipe::new(stdout, cap)?,
        stderr: Some(OutputPipe::new(stderr, cap)?),
    };
    Ok((output, [stdout_writer, stderr_writer]))
}

/// The read end of a pipe, and the output that has been read from it.
pub(crate) struct OutputPipe {
    pipe: Receiver,
    buffer: TruncatingBuffer,
    ended: bool,
}

impl OutputPipe {
    pub(crate) fn new(reader: OwnedFd, cap: usize) -> io::Result<Self> {
        // The kernel checks the pipe's mode when a command opens `/dev/stderr`, possibly as another
        // user.
        crate::pipe_mode::set(&reader, 0o622)?;
        let pipe = Receiver::from_owned_fd_unchecked(reader)?;
        Ok(Self { pipe, buffer: TruncatingBuffer::new(cap), ended: false })
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.ended {
            let ready = ready!(self.pipe.poll_read_ready(cx));
            match ready.and_then(|()| self.pipe.try_io(|| self.buffer.read_from(&self.pipe))) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => self.ended = true,
                Ok(_) => {}
            }
        }
        Poll::Ready(())
    }

    /// Returns the output written so far. Anything that a background job writes later is read and
    /// discarded, so that the job neither blocks nor dies of a broken pipe.
    fn finish(mut self) -> TruncatingBuffer {
        // One read empties a pipe of the usual size. The bound is for writers that never stop.
        const LARGEST_PIPE_IN_READS: usize = 17;
        for _ in 0..LARGEST_PIPE_IN_READS {
            if self.ended {
                break;
            }
            match self.buffer.read_from(&self.pipe) {
                Ok(0) => self.ended = true,
                Ok(_) => {}
                Err(_) => break,
            }
        }
        let buffer = std::mem::replace(&mut self.buffer, TruncatingBuffer::new(0));
        if !self.ended {
            tokio::spawn(poll_fn(move |cx| self.poll_end(cx)));
        }
        buffer
    }
}

/// A command's two output streams. If `stderr` is `None`, both go through the `stdout` pipe.
pub(crate) struct Output {
    pub stdout: OutputPipe,
    pub stderr: Option<OutputPipe>,
}

impl Output {
    /// Reads both streams until `work` finishes.
    pub(crate) async fn collect_while<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let mut stderr_first = false;
        poll_fn(|cx| {
            let result = work.as_mut().poll(cx);
            // Alternate which pipe is read first, or heavy output on one would starve the other.
            let mut pipes = [Some(&mut self.stdout), self.stderr.as_mut()];
            stderr_first = !stderr_first;
            pipes.rotate_left(stderr_first.into());
            for pipe in pipes.into_iter().flatten() {
                let _ = pipe.poll_end(cx);
            }
            result
        })
        .await
    }

    pub(crate) fn into_outcome(self, ending: Ending, duration: Duration) -> Outcome {
        let stdout = self.stdout.finish();
        let stderr = self.stderr.map_or(TruncatingBuffer::new(0), OutputPipe::finish);
        Outcome {
            ending,
            truncated: stdout.dropped > 0 || stderr.dropped > 0,
            stdout: stdout.into_bytes(),
            stderr: stderr.into_bytes(),
            duration,
            shell_replaced: false,
        }
    }
}

/// Keeps the first and last bytes of a stream: `cap` bytes in total, or fewer if the memory budget
/// is used up.
struct TruncatingBuffer {
    head_cap: usize,
    tail_cap: usize,
    reservation: Reservation,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
}

impl TruncatingBuffer {
    fn new(cap: usize) -> Self {
        let (head_cap, tail_cap, reservation) =
            (cap / 2, cap.div_ceil(2), buffers::COMMANDS.take(0));
        Self {
            head_cap,
            tail_cap,
            reservation,
            head: Vec::new(),
            tail: VecDeque::new(),
            dropped: 0,
        }
    }

    fn read_from(&mut self, pipe: &Receiver) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); 64 << 10];
        let (bytes, _) = rustix::io::read(pipe, &mut buffer)?;
        self.push(bytes);
        Ok(bytes.len())
    }

    fn push(&mut self, bytes: &[u8]) {
        let held =
            (self.head.len() + self.tail.len() + bytes.len()).min(self.head_cap + self.tail_cap);
        if !self.reservation.grow_to(held) {
            self.head_cap = self.head_cap.min(self.head.len().max(MIN_BUFFER_BYTES));
            self.tail_cap = self.tail_cap.min(self.tail.len().max(MIN_BUFFER_BYTES));
        }
        let (head_cap, tail_cap) = (self.head_cap, self.tail_cap);
        let (for_head, rest) = bytes.split_at(bytes.len().min(head_cap - self.head.len()));
        self.head.extend_from_slice(for_head);
        let excess = (self.tail.len() + rest.len()).saturating_sub(tail_cap);
        let from_tail = excess.min(self.tail.len());
        self.tail.drain(..from_tail);
        self.tail.extend(&rest[excess - from_tail..]);
        self.dropped += excess as u64;
    }

    fn into_bytes(mut self) -> Bytes {
        if self.dropped > 0 {
            self.drop_split_characters();
            self.head.extend(format!("\n[... {} bytes cut ...]\n", self.dropped).bytes());
        }
        let (front, back) = self.tail.as_slices();
        self.head.reserve_exact(front.len() + back.len());
        self.head.extend_from_slice(front);
        self.head.extend_from_slice(back);
        self.head.into()
    }

    fn drop_split_characters(&mut self) {
        let last_bytes = &self.head[self.head.len().saturating_sub(3)..];
        let unfinished = last_bytes.utf8_chunks().last().map(|chunk| chunk.invalid());
        let in_head =
            unfinished.filter(|bytes| bytes.first() >= Some(&0xc0)).map_or(0, <[u8]>::len);
        let in_tail = self.tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
        self.head.truncate(self.head.len() - in_head);
        self.tail.drain(..in_tail);
        self.dropped += (in_head + in_tail) as u64;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_byte_is_kept_or_counted(text in "[aé€😀]{0,60}", cap in 0..150usize, size in 1..99usize) {
            let mut buffer = TruncatingBuffer::new(cap);
            text.as_bytes().chunks(size).for_each(|chunk| buffer.push(chunk));
            let buffer = String::from_utf8(buffer.into_bytes().into()).unwrap();
            if text.len() <= cap {
                prop_assert_eq!(buffer, text);
            } else {
                let (head, rest) = buffer.split_once("\n[... ").unwrap();
                let (cut, tail) = rest.split_once(" bytes cut ...]\n").unwrap();
                prop_assert!(text.starts_with(head) && text.ends_with(tail));
                prop_assert!((cap.saturating_sub(6)..=cap).contains(&(head.len() + tail.len())));
                prop_assert_eq!(head.len() + cut.parse::<usize>().unwrap() + tail.len(), text.len());
            }
        }
    }
}
