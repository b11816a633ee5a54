//! Converts an image layer from a tar stream into an overlay folder, and back.
//!
//! Both conversions run as root of the sandboxes' user namespace, so owners need no translation.
//! They also `chroot` into the folder, so no name or link can lead out of it.

use std::{
    env,
    fs::{self, File},
    io::{self, BufReader, BufWriter, ErrorKind, Write},
    os::unix::fs::chroot,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::fs::Mode;
use sandgate_archive::{Packer, Unpacker, read_entries, with_path};
use sandgate_jail::ResourceLevel;

/// The size charged for each entry beyond its content, so that a flood of empty files also reaches
/// the limit.
const BLOCK: u64 = 4096;
const BUFFER_BYTES: usize = 1 << 18;
const FLUSH_EVERY: Duration = Duration::from_millis(500);

/// Unpacks standard input into a new `folder`, and prints its size on disk. As soon as the size
/// would exceed `limit`, it stops and prints that larger size.
pub(crate) fn unpack(folder: &Path, limit: u64) -> io::Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    fs::create_dir(folder).map_err(|error| with_path(folder, error))?;
    confine_to(folder)?;
    let top = File::open("/")?;
    // The disk would otherwise be idle until the end, and the flush there would take a fifth of the time.
    // It has its own descriptor, because each is told of a write error only once.
    let flushed = File::open("/")?;
    thread::Builder::new().spawn(move || {
        loop {
            thread::sleep(FLUSH_EVERY);
            rustix::fs::syncfs(&flushed).ok();
        }
    })?;

    let (mut unpacker, mut size) = (Unpacker::new("/"), 0u64);
    unpacker.is_layer = true;
    let input = BufReader::with_capacity(BUFFER_BYTES, io::stdin().lock());
    let unpacked = read_entries(input, |entry| {
        size = size.saturating_add(entry.size()).saturating_add(BLOCK);
        if size > limit {
            return Err(ErrorKind::FileTooLarge.into());
        }
        ResourceLevel::require_disk_room(&top, entry.size())?;
        let name = entry.path()?.into_owned();
        size += BLOCK * unpacker.add(entry, &name)? as u64;
        Ok(())
    });
    if size <= limit {
        unpacked?;
        unpacker.finish()?;
        // A layer is never verified again, so it must not be partly written after a power cut.
        rustix::fs::syncfs(top)?;
    }
    writeln!(io::stdout(), "{size}")
}

/// Writes the working folder to standard output, without the paths in `left_out`, which are relative to it.
pub(crate) fn pack(left_out: &[PathBuf]) -> io::Result<()> {
    confine_to(Path::new("."))?;
    // Bypass `Stdout`, which would flush at every newline.
    let output = File::from(rustix::io::dup(io::stdout())?);
    let mut packer = Packer::new(BufWriter::with_capacity(BUFFER_BYTES, output));
    packer.add_overlay(Path::new("/"), left_out)?;
    packer.finish()
}

fn confine_to(folder: &Path) -> io::Result<()> {
    chroot(folder)?;
    env::set_current_dir("/")
}
