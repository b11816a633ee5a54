//! Archives do not say how they are compressed, so their first bytes decide, as in Docker.

use std::io::{self, BufReader, Read};

const BUFFER_BYTES: usize = 1 << 16;
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const BZIP2: &[u8] = b"BZh";
const XZ: &[u8] = b"\xfd7zXZ\0";
/// Twice what `xz -9` needs. An archive can ask for gigabytes.
const XZ_MEMORY_KIB: u32 = 130 << 10;

pub fn decompressed<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, source);
    let mut start = Vec::new();
    source.by_ref().take(XZ.len() as u64).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(source);
    Ok(match start {
        _ if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        _ if start.starts_with(ZSTD) => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ if start.starts_with(BZIP2) => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        _ if start.starts_with(XZ) => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, XZ_MEMORY_KIB))
        }
        _ => Box::new(whole),
    })
}

/// `start` is the beginning of a file.
pub fn is_compressed(start: &[u8]) -> bool {
    [GZIP, ZSTD, BZIP2, XZ].iter().any(|magic| start.starts_with(magic))
}
