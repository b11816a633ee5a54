//! Buffers the latest output of a background process for its readers.
//!
//! While no reader is connected, new output pushes out the oldest. While a reader is connected, a
//! full buffer blocks the process until the reader catches up.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use futures::{Stream, stream};
use sandgate_link::calls::{Channel, Exit, Offsets, OutputEvent};
use tokio::sync::watch;

use crate::{
    buffers::{self, Reservation},
    random::random,
};

/// The size limit for each channel, if the sandbox has enough memory.
const MAX_BUFFER_BYTES: usize = 4 << 20;
const MIN_BUFFER_BYTES: usize = 2 * CHUNK;
pub(super) const CHUNK: usize = 64 << 10;
/// The id of a placeholder that preserves the output until the first real reader connects.
const PLACEHOLDER_READER: u64 = 0;
const FIRST_READER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct OutputBuffer(watch::Sender<State>);

#[derive(Default)]
struct State {
    kept: [VecDeque<u8>; 2],
    /// The memory reserved by each channel that has outgrown `MIN_BUFFER_BYTES`. It is released
    /// when the process ends.
    reservations: [Option<Reservation>; 2],
    written: Offsets,
    readers: HashMap<u64, Offsets>,
    exit: Option<Exit>,
}

impl State {
    fn first_kept(&self, channel: Channel) -> u64 {
        self.written[channel] - self.kept[channel as usize].len() as u64
    }

    /// Returns how many bytes the channel's buffer may hold.
    fn size(&self, channel: Channel) -> usize {
        self.reservations[channel as usize]
            .as_ref()
            .map_or(0, Reservation::bytes)
            .max(MIN_BUFFER_BYTES)
    }

    /// Tries to reserve memory for `more` bytes and one further chunk.
    fn grow(&mut self, channel: Channel, more: usize) {
        let wanted = (self.kept[channel as usize].len() + more + CHUNK)
            .next_power_of_two()
            .min(MAX_BUFFER_BYTES);
        if wanted > self.size(channel) {
            self.reservations[channel as usize]
                .get_or_insert_with(|| buffers::PROCESSES.take(0))
                .grow_to(wanted);
        }
    }

    /// Returns how many of the buffered bytes the slowest reader has not read yet.
    fn unread(&self, channel: Channel) -> usize {
        let slowest = self.readers.values().map(|offsets| offsets[channel]).min();
        slowest.map_or(0, |at| (self.written[channel] - at.max(self.first_kept(channel))) as usize)
    }

    fn trim(&mut self, channel: Channel, length: usize) {
        let length = length.max(self.unread(channel));
        let kept = &mut self.kept[channel as usize];
        kept.drain(..kept.len().saturating_sub(length));
    }

    fn data(&self, channel: Channel, from: u64, until: u64) -> Option<(u64, Vec<u8>)> {
        let (offset, kept) = (from.max(self.first_kept(channel)), &self.kept[channel as usize]);
        let start = (offset - self.first_kept(channel)) as usize;
        let end = start + (until.saturating_sub(offset) as usize).min(CHUNK);
        let (front, back) = kept.as_slices();
        let split = front.len();
        let parts = [
            &front[start.min(split)..end.min(split)],
            &back[start.saturating_sub(split)..end.saturating_sub(split)],
        ];
        // The data is empty if the whole range was dropped. The reader detects that from the
        // offset.
        (from < until).then(|| (offset, parts.concat()))
    }
}

impl OutputBuffer {
    pub(super) fn new(await_reader: bool) -> Self {
        let buffer = Self(watch::Sender::default());
        if await_reader {
            let placeholder = Reader::join(&buffer, PLACEHOLDER_READER, Offsets::default());
            tokio::spawn(async move {
                tokio::time::sleep(FIRST_READER_TIMEOUT).await;
                drop(placeholder);
            });
        }
        buffer
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.0.borrow().exit
    }

    pub(super) fn written(&self) -> Offsets {
        self.0.borrow().written
    }

    pub(super) fn held(&self) -> usize {
        self.0.borrow().kept.iter().map(VecDeque::capacity).sum()
    }

    /// Waits until another chunk fits without pushing out unread output.
    pub(super) async fn wait_for_space(&self, channel: Channel) {
        self.until(|state| {
            state.exit.is_some() || state.unread(channel) + CHUNK <= state.size(channel)
        })
        .await;
    }

    /// Output that arrives after the exit comes from a leftover child process, and is dropped.
    pub(super) fn append(&self, channel: Channel, bytes: &[u8]) {
        self.0.send_if_modified(|state| {
            if state.exit.is_some() {
                return false;
            }
            state.grow(channel, bytes.len());
            state.trim(channel, state.size(channel).saturating_sub(bytes.len()));
            let kept = &mut state.kept[channel as usize];
            // Growing in powers of two reaches the limit exactly. Doubling any other size would
            // exceed it.
            kept.reserve_exact((kept.len() + bytes.len()).next_power_of_two() - kept.len());
            kept.extend(bytes);
            state.written[channel] += bytes.len() as u64;
            true
        });
    }

    pub(super) fn finish(&self, exit: Exit) {
        self.0.send_modify(|state| {
            (state.exit, state.reservations) = (Some(exit), Default::default())
        });
    }

    pub(super) async fn finished(&self) {
        self.until(|state| state.exit.is_some()).await;
    }

    /// Drops all output that no reader is waiting for.
    pub(super) fn release(&self) {
        self.0.send_modify(|state| {
            for channel in Channel::BOTH {
                state.trim(channel, 0);
                state.kept[channel as usize].shrink_to_fit();
            }
        });
    }

    /// Streams the events up to `until`, or up to the exit if that is `None`. Neither `from` nor
    /// `until` may be past the output written so far.
    pub(super) fn read(
        &self,
        from: Offsets,
        until: Option<Offsets>,
    ) -> impl Stream<Item = OutputEvent> + use<> {
        let reader = Reader::join(self, random() | 1, from);
        self.0.send_modify(|state| _ = state.readers.remove(&PLACEHOLDER_READER));
        stream::unfold(Some(reader), move |reader| async move {
            let mut reader = reader?;
            let event = reader.next(until).await?;
            let reader = matches!(event, OutputEvent::Data { .. }).then_some(reader);
            Some((event, reader))
        })
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

/// A reader's position. Output from this position on stays in the buffer until the reader is
/// dropped.
struct Reader {
    buffer: OutputBuffer,
    id: u64,
    at: Offsets,
    /// The channels are read alternately, so that heavy output on one does not starve the other.
    order: [Channel; 2],
}

impl Reader {
    fn join(buffer: &OutputBuffer, id: u64, at: Offsets) -> Self {
        buffer.0.send_modify(|state| _ = state.readers.insert(id, at));
        Self { buffer: buffer.clone(), id, at, order: Channel::BOTH }
    }

    async fn next(&mut self, until: Option<Offsets>) -> Option<OutputEvent> {
        if until.is_none() {
            self.buffer.until(|state| state.exit.is_some() || state.written != self.at).await;
        }
        let found = {
            let state = self.buffer.0.borrow();
            let end = until.unwrap_or(state.written);
            self.order.into_iter().find_map(|channel| {
                Some((channel, state.data(channel, self.at[channel], end[channel])?))
            })
        };
        let Some((channel, (offset, data))) = found else {
            return self.buffer.exit().filter(|_| until.is_none()).map(OutputEvent::Exit);
        };
        self.order.reverse();
        self.at[channel] = offset + data.len() as u64;
        self.buffer.0.send_modify(|state| _ = state.readers.insert(self.id, self.at));
        Some(OutputEvent::Data { channel, offset, data: data.into() })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.buffer.0.send_modify(|state| _ = state.readers.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};
    use proptest::{prelude::*, test_runner::RngSeed};
    use sandgate_link::calls::{Channel::Stdout, Ending};
    use tokio::task::unconstrained;

    use super::*;

    const EXIT: Exit = Exit { ending: Ending::Exited(0), duration: Duration::ZERO };

    fn fill(buffer: &OutputBuffer) -> usize {
        let mut written = 0;
        while written < 2 * MAX_BUFFER_BYTES
            && unconstrained(buffer.wait_for_space(Stdout)).now_or_never().is_some()
        {
            buffer.append(Stdout, &[0; CHUNK]);
            written += CHUNK;
        }
        written
    }

    #[test]
    fn only_a_connected_reader_holds_up_the_process() {
        let buffer = OutputBuffer::new(false);
        let reader = buffer.read(Offsets::default(), None);
        assert_eq!(fill(&buffer), MAX_BUFFER_BYTES);
        drop(reader);
        assert_eq!(fill(&buffer), 2 * MAX_BUFFER_BYTES);
        assert_eq!(buffer.held(), MAX_BUFFER_BYTES);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_never_comes_is_given_up() {
        let buffer = OutputBuffer::new(true);
        assert_eq!(fill(&buffer), MAX_BUFFER_BYTES);
        tokio::time::sleep(2 * FIRST_READER_TIMEOUT).await;
        assert_eq!(fill(&buffer), 2 * MAX_BUFFER_BYTES);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

        #[test]
        fn any_offset_gives_the_rest_of_what_is_kept(
            writes in prop::collection::vec(1..CHUNK, 1..250),
            share in 0.0..=1.0,
        ) {
            let (buffer, mut whole) = (OutputBuffer::new(false), Vec::new());
            for (number, length) in writes.into_iter().enumerate() {
                let bytes = vec![number as u8; length];
                buffer.append(Stdout, &bytes);
                whole.extend(bytes);
            }
            buffer.finish(EXIT);
            let from = (whole.len() as f64 * share) as usize;
            let events = buffer.read(Offsets { stdout: from as u64, stderr: 0 }, None);
            let mut events: Vec<_> = events.collect().now_or_never().unwrap();
            prop_assert_eq!(events.pop(), Some(OutputEvent::Exit(EXIT)));

            let mut at = from.max(whole.len().saturating_sub(MAX_BUFFER_BYTES));
            for event in events {
                let OutputEvent::Data { offset, data, .. } = event else { unreachable!() };
                prop_assert!(offset as usize == at && whole[at..].starts_with(&data));
                at += data.len();
            }
            prop_assert_eq!(at, whole.len());
        }
    }
}
