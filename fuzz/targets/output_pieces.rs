//! A process's output reads the same in pieces as whole, and each piece's offset is where it ends.
#![no_main]

#[path = "../../crates/api/src/v1/splitter.rs"]
#[expect(dead_code, reason = "this target needs only a part")]
mod splitter;
#[path = "../../crates/api/src/text.rs"]
mod text;

use std::time::Duration;

use bytes::Bytes;
use sandgate_link::calls::{Channel, Ending, Exit, Offsets, OutputEvent};
use splitter::{Part, Splitter};

libfuzzer_sys::fuzz_target!(|writes: Vec<(bool, Vec<u8>)>| {
    let (mut events, mut written) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (to_stderr, data) in writes {
        let channel = Channel::BOTH[usize::from(to_stderr)];
        let offset = written[channel as usize].len() as u64;
        written[channel as usize].extend_from_slice(&data);
        events.push(OutputEvent::Data { channel, offset, data: Bytes::from(data) });
    }
    events.push(OutputEvent::Exit(Exit { ending: Ending::Exited(0), duration: Duration::ZERO }));

    let mut splitter = Splitter::new(Offsets::default(), true);
    let (mut reached, mut shown) = (Offsets::default(), [String::new(), String::new()]);
    for piece in events.into_iter().flat_map(|event| splitter.split(event)) {
        match piece.part {
            Part::Data(channel, data) => {
                reached[channel] += data.len() as u64;
                shown[channel as usize] += &text::escaped(&data);
            }
            Part::Missed(..) => panic!("nothing was dropped"),
            Part::Exit(_) => {}
        }
        assert_eq!(piece.next, reached);
    }
    assert_eq!(shown, written.map(|stream| text::escaped(&stream)));
});
