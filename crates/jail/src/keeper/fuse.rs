//! Serves the [`SizeFile`]s through FUSE, so that each read has current figures.
//!
//! A few read-only files need only a few of the protocol's requests. `linux/fuse.h` has their layouts.

use std::{
    collections::VecDeque,
    fs::File,
    io::{
        self,
        ErrorKind::{NotFound, WouldBlock},
        Read, Write,
    },
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::io::Errno;

use super::{Size, SizeFile};

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const BATCH_FORGET: u32 = 42;

const VERSION: [u32; 2] = [7, 31];
const HEADER_BYTES: usize = 40;
/// The smallest read buffer that the kernel accepts.
const REQUEST_BYTES: usize = 8192;
const ROOT_NODE: u64 = 1;
const FIRST_FILE_NODE: u64 = 2;
/// With this flag, reads bypass the page cache, and so continue past the stated size of 0, as in
/// `/proc`.
const DIRECT_IO: u32 = 1;
const VALID_FOR_SECONDS: u64 = u32::MAX as u64;
const MAX_CACHED_TEXTS: usize = 32;

pub(super) struct FileServer {
    device: File,
    opened: u64,
    /// The text for each open file handle, so that a file that is read in pieces does not change
    /// between reads.
    texts: VecDeque<(u64, String)>,
}

impl FileServer {
    pub(super) fn new(device: OwnedFd) -> Self {
        Self { device: device.into(), opened: 0, texts: VecDeque::new() }
    }

    /// Answers one request. The device must be non-blocking, because the kernel withdraws a killed
    /// process's request.
    pub(super) fn answer(&mut self, size: &mut Size) -> io::Result<()> {
        let mut request = [0; REQUEST_BYTES];
        match self.device.read(&mut request) {
            Err(error) if matches!(error.kind(), WouldBlock | NotFound) => return Ok(()),
            read => read?,
        };
        let (operation, id, node) =
            (u32_at(&request, 4), u64_at(&request, 8), u64_at(&request, 16));
        if matches!(operation, FORGET | BATCH_FORGET) {
            return Ok(());
        }
        let (error, body) = match self.reply(operation, node, &request[HEADER_BYTES..], size) {
            Ok(body) => (0, body),
            Err(error) => (-error.raw_os_error(), Vec::new()),
        };
        let header = words(&[16 + body.len() as u32, error as u32]);
        // The write fails if the reading process has ended.
        self.device.write_all(&[&header[..], &id.to_ne_bytes(), &body].concat()).ok();
        Ok(())
    }

    fn reply(
        &mut self,
        operation: u32,
        node: u64,
        arguments: &[u8],
        size: &mut Size,
    ) -> Result<Vec<u8>, Errno> {
        Ok(match operation {
            INIT => [words(&VERSION), vec![0; 56]].concat(),
            LOOKUP => {
                let name = arguments.split(|byte| *byte == 0).next();
                let index =
                    SizeFile::ALL.iter().position(|file| Some(file.name().as_bytes()) == name);
                let node = FIRST_FILE_NODE + index.ok_or(Errno::NOENT)? as u64;
                [longs(&[node, 0, VALID_FOR_SECONDS, VALID_FOR_SECONDS, 0]), attributes(node)]
                    .concat()
            }
            GETATTR => [longs(&[VALID_FOR_SECONDS, 0]), attributes(node)].concat(),
            OPEN => {
                self.opened += 1;
                [longs(&[self.opened]), words(&[DIRECT_IO, 0])].concat()
            }
            READ => {
                let file = SizeFile::ALL.get(node.wrapping_sub(FIRST_FILE_NODE) as usize);
                let (handle, offset) = (u64_at(arguments, 0), u64_at(arguments, 8) as usize);
                let text = self.text(handle, offset, *file.ok_or(Errno::ISDIR)?, size);
                let rest = text.as_bytes().get(offset..).unwrap_or_default();
                rest[..rest.len().min(u32_at(arguments, 16) as usize)].into()
            }
            STATFS => [longs(&[0; 5]), words(&[4096, 255, 4096]), vec![0; 28]].concat(),
            RELEASE => Vec::new(),
            _ => return Err(Errno::NOSYS),
        })
    }

    fn text(&mut self, handle: u64, offset: usize, file: SizeFile, size: &mut Size) -> &str {
        let known = self.texts.iter().position(|(known, _)| *known == handle);
        let known = known.and_then(|index| self.texts.remove(index)).filter(|_| offset > 0);
        self.texts.truncate(MAX_CACHED_TEXTS - 1);
        self.texts.push_front(known.unwrap_or_else(|| (handle, size.text_of(file))));
        &self.texts[0].1
    }
}

impl AsFd for FileServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

/// Returns the attributes of a node: owned by root, readable by all, and with no size or times.
fn attributes(node: u64) -> Vec<u8> {
    let mode = if node == ROOT_NODE { libc::S_IFDIR | 0o555 } else { libc::S_IFREG | 0o444 };
    [longs(&[node, 0, 0, 0, 0, 0]), words(&[0, 0, 0, mode, 1, 0, 0, 0, 0, 0])].concat()
}

fn words(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_ne_bytes()).collect()
}

fn longs(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_ne_bytes()).collect()
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(std::array::from_fn(|index| bytes[at + index]))
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(std::array::from_fn(|index| bytes[at + index]))
}
