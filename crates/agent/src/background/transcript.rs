//! The latest output of a process, and its readers.
//!
//! With no reader, old output makes way for new. With one, the process waits for it.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use futures::{Stream, stream};
use sandgate_link::calls::{Channel, Exit, Offsets, OutputEvent};
use tokio::sync::watch;

use crate::{
    buffers::{self, Lease},
    random::random,
};

/// Of each channel, if the sandbox has memory to spare.
const KEPT: usize = 4 << 20;
const ALWAYS_KEPT: usize = 2 * CHUNK;
pub(super) const CHUNK: usize = 64 << 10;
/// Stands in for the first reader, until it arrives.
const AWAITED: u64 = 0;
const AWAITED_FOR: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Transcript(watch::Sender<State>);

#[derive(Default)]
struct State {
    kept: [VecDeque<u8>; 2],
    /// For each channel that has outgrown what is always kept, until the process ends.
    leases: [Option<Lease>; 2],
    written: Offsets,
    readers: HashMap<u64, Offsets>,
    exit: Option<Exit>,
}

impl State {
    fn first_kept(&self, channel: Channel) -> u64 {
        self.written[channel] - self.kept[channel as usize].len() as u64
    }

    /// How many bytes may be kept.
    fn size(&self, channel: Channel) -> usize {
        self.leases[channel as usize].as_ref().map_or(0, Lease::bytes).max(ALWAYS_KEPT)
    }

    /// Asks for room for `more` bytes, and for the chunk after them.
    fn grow(&mut self, channel: Channel, more: usize) {
        let wanted =
            (self.kept[channel as usize].len() + more + CHUNK).next_power_of_two().min(KEPT);
        if wanted > self.size(channel) {
            self.leases[channel as usize]
                .get_or_insert_with(|| buffers::PROCESSES.take(0))
                .grow_to(wanted);
        }
    }

    /// How many of the kept bytes the slowest reader has yet to see.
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
        // Empty if all of it was dropped, which the reader learns from the offset.
        (from < until).then(|| (offset, parts.concat()))
    }
}

impl Transcript {
    pub(super) fn new(await_reader: bool) -> Self {
        let transcript = Self(watch::Sender::default());
        if await_reader {
            let stand_in = Reader::join(&transcript, AWAITED, Offsets::default());
            tokio::spawn(async move {
                tokio::time::sleep(AWAITED_FOR).await;
                drop(stand_in);
            });
        }
        transcript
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

    /// Waits until another chunk would push out nothing that a reader wants.
    pub(super) async fn room(&self, channel: Channel) {
        self.until(|state| {
            state.exit.is_some() || state.unread(channel) + CHUNK <= state.size(channel)
        })
        .await;
    }

    /// What comes after the exit is a stray child's, and is dropped.
    pub(super) fn append(&self, channel: Channel, bytes: &[u8]) {
        self.0.send_if_modified(|state| {
            if state.exit.is_some() {
                return false;
            }
            state.grow(channel, bytes.len());
            state.trim(channel, state.size(channel).saturating_sub(bytes.len()));
            let kept = &mut state.kept[channel as usize];
            // Powers of two meet the limit exactly, where doubling from any other size would overshoot.
            kept.reserve_exact((kept.len() + bytes.len()).next_power_of_two() - kept.len());
            kept.extend(bytes);
            state.written[channel] += bytes.len() as u64;
            true
        });
    }

    pub(super) fn finish(&self, exit: Exit) {
        self.0.send_modify(|state| (state.exit, state.leases) = (Some(exit), Default::default()));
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

    /// The events up to `until`, or else up to the exit. Neither offset may be past what is written.
    pub(super) fn read(
        &self,
        from: Offsets,
        until: Option<Offsets>,
    ) -> impl Stream<Item = OutputEvent> + use<> {
        let reader = Reader::join(self, random() | 1, from);
        self.0.send_modify(|state| _ = state.readers.remove(&AWAITED));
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

/// Holds back the output from its place on, until it is dropped.
struct Reader {
    transcript: Transcript,
    id: u64,
    at: Offsets,
    /// The channels take turns, so that a flood on one does not starve the other.
    order: [Channel; 2],
}

impl Reader {
    fn join(transcript: &Transcript, id: u64, at: Offsets) -> Self {
        transcript.0.send_modify(|state| _ = state.readers.insert(id, at));
        Self { transcript: transcript.clone(), id, at, order: Channel::BOTH }
    }

    async fn next(&mut self, until: Option<Offsets>) -> Option<OutputEvent> {
        if until.is_none() {
            self.transcript.until(|state| state.exit.is_some() || state.written != self.at).await;
        }
        let found = {
            let state = self.transcript.0.borrow();
            let end = until.unwrap_or(state.written);
            self.order.into_iter().find_map(|channel| {
                Some((channel, state.data(channel, self.at[channel], end[channel])?))
            })
        };
        let Some((channel, (offset, data))) = found else {
            return self.transcript.exit().filter(|_| until.is_none()).map(OutputEvent::Exit);
        };
        self.order.reverse();
        self.at[channel] = offset + data.len() as u64;
        self.transcript.0.send_modify(|state| _ = state.readers.insert(self.id, self.at));
        Some(OutputEvent::Data { channel, offset, data: data.into() })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.transcript.0.send_modify(|state| _ = state.readers.remove(&self.id));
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

    fn fill(transcript: &Transcript) -> usize {
        let mut written = 0;
        while written < 2 * KEPT && unconstrained(transcript.room(Stdout)).now_or_never().is_some()
        {
            transcript.append(Stdout, &[0; CHUNK]);
            written += CHUNK;
        }
        written
    }

    #[test]
    fn only_a_connected_reader_holds_up_the_process() {
        let transcript = Transcript::new(false);
        let reader = transcript.read(Offsets::default(), None);
        assert_eq!(fill(&transcript), KEPT);
        drop(reader);
        assert_eq!(fill(&transcript), 2 * KEPT);
        assert_eq!(transcript.held(), KEPT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_never_comes_is_given_up() {
        let transcript = Transcript::new(true);
        assert_eq!(fill(&transcript), KEPT);
        tokio::time::sleep(2 * AWAITED_FOR).await;
        assert_eq!(fill(&transcript), 2 * KEPT);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

        #[test]
        fn any_offset_gives_the_rest_of_what_is_kept(
            writes in prop::collection::vec(1..CHUNK, 1..250),
            share in 0.0..=1.0,
        ) {
            let (transcript, mut whole) = (Transcript::new(false), Vec::new());
            for (number, length) in writes.into_iter().enumerate() {
                let bytes = vec![number as u8; length];
                transcript.append(Stdout, &bytes);
                whole.extend(bytes);
            }
            transcript.finish(EXIT);
            let from = (whole.len() as f64 * share) as usize;
            let events = transcript.read(Offsets { stdout: from as u64, stderr: 0 }, None);
            let mut events: Vec<_> = events.collect().now_or_never().unwrap();
            prop_assert_eq!(events.pop(), Some(OutputEvent::Exit(EXIT)));

            let mut at = from.max(whole.len().saturating_sub(KEPT));
            for event in events {
                let OutputEvent::Data { offset, data, .. } = event else { unreachable!() };
                prop_assert!(offset as usize == at && whole[at..].starts_with(&data));
                at += data.len();
            }
            prop_assert_eq!(at, whole.len());
        }
    }
}
