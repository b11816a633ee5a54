//! A session's output as ROCK shows it.

use std::{borrow::Cow, sync::LazyLock};

use bytes::Bytes;
use regex::bytes::Regex;

/// Matches control sequences, operating system commands (titles and links), and short escapes.
static ESCAPE_SEQUENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
        .expect("the pattern is valid")
});

/// Removes ANSI sequences, and trims white space at both ends.
pub(super) fn of_session(bytes: Bytes) -> Bytes {
    let plain = match ESCAPE_SEQUENCE.replace_all(&bytes, b"") {
        Cow::Owned(plain) => plain.into(),
        Cow::Borrowed(_) => bytes.clone(),
    };
    let first = plain.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let rest = plain.slice(first.len() - first.trim_start().len()..);
    let last = rest.utf8_chunks().last().filter(|chunk| chunk.invalid().is_empty());
    let last = last.map_or("", |chunk| chunk.valid());
    rest.slice(..rest.len() - (last.len() - last.trim_end().len()))
}

#[cfg(test)]
mod tests {
    fn of_session(bytes: &'static [u8]) -> String {
        crate::text::escaped(&super::of_session(bytes.into()))
    }

    #[test]
    fn a_session_loses_escape_sequences_and_no_text() {
        let colours = b"\n \x1b[1;31mred\x1b(B\x1b[m a\rb\0\x1b[?25h \n";
        assert_eq!(of_session(colours), "red a\rb\0");
        assert_eq!(of_session(b"\x1b]8;;http://a\x1b\\link\x1b]8;;\x07."), "link.");
        assert_eq!(of_session(b"\x1b]never closed\nnext\x07"), "never closed\nnext\x07");
        assert_eq!(of_session(b"a\x1b\xff"), "a\x1b\\xff");
    }
}
