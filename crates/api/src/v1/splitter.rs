//! Cuts output between characters, so that each piece is whole text and no offset lies inside a character.

use sandgate_link::calls::{Channel, Exit, Offsets, OutputEvent};

use crate::text::unfinished_length;

pub(super) struct Splitter {
    /// Bytes may be cut anywhere.
    as_text: bool,
    /// Up to where pieces have been made.
    pub(super) at: Offsets,
    /// For each channel, the start of a character.
    held: [Vec<u8>; 2],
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
        Self { as_text, at, held: Default::default() }
    }

    pub(super) fn split(&mut self, event: OutputEvent) -> Vec<Piece> {
        let mut pieces = Vec::new();
        match event {
            OutputEvent::Data { channel, offset, data } => {
                let held = &mut self.held[channel as usize];
                let ahead = offset.saturating_sub(self.at[channel]);
                if ahead > held.len() as u64 {
                    held.clear();
                    self.at[channel] = offset;
                    pieces.push(Piece { part: Part::Missed(channel, ahead), next: self.at });
                }
                held.extend_from_slice(&data);
                let unfinished = unfinished_length(held);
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
        let held = &mut self.held[channel as usize];
        let length = held.len() - if self.as_text { unfinished } else { 0 };
        let data = held.drain(..length).collect();
        self.at[channel] = self.at[channel].saturating_add(length as u64);
        (length > 0).then_some(Piece { part: Part::Data(channel, data), next: self.at })
    }
}
