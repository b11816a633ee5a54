//! Converts output bytes to text.

/// Shows each byte that is not UTF-8 as the four characters `\xff`, as ROCK does.
pub(crate) fn escaped(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The length of the incomplete UTF-8 character at the end of `bytes`, or 0.
pub(crate) fn unfinished_length(bytes: &[u8]) -> usize {
    let is_unfinished = |tail| {
        str::from_utf8(tail)
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3))
        .find(|length| is_unfinished(&bytes[bytes.len() - length..]))
        .unwrap_or(0)
}
