//! Reads an archive that anybody may have written.

use std::{
    cell::Cell,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use tar::{Archive, Entry};

use crate::error::invalid;

/// The size limit for one entry's names and attributes, which the parser holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Calls `visit` for each entry, and then reads `input` to its end. Returns whether the archive had
/// its end marker, since the parser reports no error if an archive is cut between two entries.
pub fn read_entries(
    mut input: impl Read,
    mut visit: impl FnMut(&mut Entry<&mut dyn Read>) -> io::Result<()>,
) -> io::Result<bool> {
    let (remaining, has_failed) = (Cell::new(MAX_HEADER_BYTES), Cell::new(false));
    let mut limited =
        LimitedReader { input: &mut input, remaining: &remaining, has_failed: &has_failed };
    let mut archive = Archive::new(&mut limited as &mut dyn Read);
    for (count, entry) in archive.entries()?.enumerate() {
        // The parser's own messages quote the input, which may be anything.
        let mut entry = entry.map_err(|error| match has_failed.get() {
            true => error,
            false => invalid(format!("after {count} entries, this is not a sound tar archive")),
        })?;
        remaining.set(u64::MAX);
        if !entry.header().entry_type().is_pax_global_extensions() {
            visit(&mut entry)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        remaining.set(MAX_HEADER_BYTES);
    }
    Ok(io::copy(&mut input, &mut io::sink())? > 0)
}

/// Makes a name relative to the archive's top, which it cannot leave: as in the kernel, `..` at the
/// top stays there.
pub fn relative(name: &Path) -> PathBuf {
    let mut path = PathBuf::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => drop(path.pop()),
            _ => {}
        }
    }
    path
}

/// A reader that fails after more than `remaining` bytes.
struct LimitedReader<'a, R> {
    input: R,
    remaining: &'a Cell<u64>,
    has_failed: &'a Cell<bool>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.has_failed.set(true);
        let count = self.input.read(buffer)?;
        let left = self.remaining.get().checked_sub(count as u64);
        let too_long = || invalid("an entry's name and attributes take more than 1 MiB");
        self.remaining.set(left.ok_or_else(too_long)?);
        self.has_failed.set(false);
        Ok(count)
    }
}
