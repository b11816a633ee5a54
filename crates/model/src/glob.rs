//! Patterns in the configuration.

/// Whether `text` is `pattern` with something, or nothing, in place of each `*`.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = tail.rsplit_once('*').unwrap_or(("", tail));
    text.strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(end))
        .and_then(|rest| {
            middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}
