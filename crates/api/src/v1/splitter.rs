//! Cuts output between characters, so that each piece is whole text and no offset lies inside a character.

use sandgate_link::calls::{Channel, Exit, Offsets, OutputEvent};

use crate::text::unfinished_length;

pub(super) struct Splitter {
    /// If false, output may be cut at any byte.
    as_text: bool,
    /// The offsets up to which output has been returned.
    pub(super) at: Offsets,
    /// For each channel, the bytes of an incomplete character.
    buffered: [Vec<u8>; 2],
}

pub(super) struct Piece {
    pub(super) part: Part,
    pub(super) next: Offsets,
}

pub(super) enum Part {
    Data(Channel, Vec<u8>),
    Missed(Channel, u64),
    Exit(Exit),
}

impl Splitter {
    pub(super) fn new(at: Offsets, as_text: bool) -> Self {
        Self { as_text, at, buffered: Default::default() }
    }

    pub(super) fn split(&mut self, event: OutputEvent) -> Vec<Piece> {
        let mut pieces = Vec::new();
        match event {
            OutputEvent::Data { channel, offset, data } => {
                let buffered = &mut self.buffered[channel as usize];
                let ahead = offset.saturating_sub(self.at[channel]);
                if ahead > buffered.len() as u64 {
                    buffered.clear();
                    self.at[channel] = offset;
                    pieces.push(Piece { part: Part::Missed(channel, ahead), next: self.at });
                }
                buffered.extend_from_slice(&data);
                let unfinished = unfinished_length(buffered);
                pieces.extend(self.release(channel, unfinished));
            }
            OutputEvent::Exit(exit) => {
                pieces.extend(
                    Channel::BOTH.into_iter().filter_map(|channel| self.release(channel, 0)),
                );
                pieces.push(Piece { part: Part::Exit(exit), next: self.at });
            }
        }
        pieces
    }

    fn release(&mut self, channel: Channel, unfinished: usize) -> Option<Piece> {
        let buffered = &mut self.buffered[channel as usize];
        let length = buffered.len() - if self.as_text { unfinished } else { 0 };
        let data = buffered.drain(..length).collect();
        self.at[channel] = self.at[channel].saturating_add(length as u64);
        (length > 0).then_some(Piece { part: Part::Data(channel, data), next: self.at })
    }
}
