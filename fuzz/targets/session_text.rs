//! Cleaning a ROCK session's output takes out colours, and loses neither a line nor a bad byte.
#![no_main]

#[path = "../../crates/api/src/rock/text.rs"]
mod session;
#[path = "../../crates/api/src/text.rs"]
#[expect(dead_code, reason = "this target needs only a part")]
mod text;

const ESCAPE: u8 = 0x1b;

fn of_session(bytes: &[u8]) -> String {
    text::escaped(&session::of_session(bytes.to_vec().into()))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let cleaned = of_session(bytes);
    assert_eq!(cleaned, cleaned.trim());
    if !bytes.contains(&ESCAPE) {
        assert_eq!(cleaned, text::escaped(bytes).trim());
        assert_eq!(of_session(&[b"\x1b[1;31m", bytes, b"\x1b[0m"].concat()), cleaned);
    }
    let ends_badly = of_session(&[b".", bytes, b"\xff"].concat());
    assert!(ends_badly.ends_with(r"\xff"), "{ends_badly:?}");
    assert_eq!(
        ends_badly.matches('\n').count(),
        bytes.iter().filter(|byte| **byte == b'\n').count()
    );
});
