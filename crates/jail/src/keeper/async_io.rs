//! Limits a sandbox's share of asynchronous I/O. The kernel has one limit for the whole machine,
//! and databases fail when it is used up.

use sandgate_jail::{Processes, read_number};

/// A context's ring has two entries of 32 bytes for each request.
const RING_BYTES_PER_REQUEST: u64 = 64;

/// Returns whether the sandbox stays within a quarter of the machine's limit after reserving
/// `requests` more.
pub(super) fn allows(requests: u32, processes: Processes) -> bool {
    let Some(limit) = read_number("/proc/sys/fs/aio-max-nr".as_ref()) else { return true };
    let ring_bytes = |mapping: &str| {
        let (start, end) = mapping.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let of_one = |pid| -> u64 {
        let mappings = Processes::read(pid, "maps");
        mappings.lines().filter(|line| line.contains("/[aio]")).filter_map(ring_bytes).sum()
    };
    // Try the machine's total first, since it is quick to read and usually low.
    let in_use = read_number("/proc/sys/fs/aio-nr".as_ref()).unwrap_or(0);
    let own = || processes.iter().map(of_one).sum::<u64>() / RING_BYTES_PER_REQUEST;
    let fits = |used: u64| used + u64::from(requests) <= limit / 4;
    fits(in_use) || fits(own())
}
