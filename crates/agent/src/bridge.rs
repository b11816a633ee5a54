//! The `connect` subcommand, which joins standard input and output to the running agent.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use crate::listener;

/// Connecting is retried for this long, because the agent may have been started only a moment ago.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn connect() -> io::Result<()> {
    let socket = dial()?;
    // Use plain files to bypass the line buffering of `Stdout`.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let inward = socket.try_clone()?;
    thread::spawn(move || forward(input, &inward).and(inward.shutdown(Shutdown::Both)));
    forward(&socket, output)
}

fn dial() -> io::Result<UnixStream> {
    let (address, started) = (listener::default_address()?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if started.elapsed() < CONNECT_TIMEOUT => {
                thread::sleep(Duration::from_millis(2))
            }
            result => return result,
        }
    }
}

/// `io::copy` is not used because it calls `splice`, which holds a pipe's lock while it waits for
/// the socket.
fn forward(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
