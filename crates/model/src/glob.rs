//! Patterns in the configuration.

/// Whether `text` matches `pattern`, in which `*` matches any text, including none.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text) in [("a", "a"), ("*", ""), ("a/*", "a/b:1"), ("a*b*c*d", "axbcxd")] {
            assert!(glob(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("a", "ab"), ("a/*", "x/a/b"), ("a*a", "a"), ("*b*c*", "cb")] {
            assert!(!glob(pattern, text), "{pattern} {text}");
        }
    }
}
