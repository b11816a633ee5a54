//! Wildcards, as Docker reads them in `COPY` and in `.dockerignore`.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use regex::bytes::{Regex, RegexSet};
use sandgate_archive::relative;

use crate::Checked;

/// A pattern for one name, with `*`, `?` and `[a-z]`.
pub struct Glob(Regex);

/// The patterns of a `.dockerignore`.
#[derive(Default)]
pub struct Ignore {
    patterns: RegexSet,
    /// For each pattern that begins with `!`, the part of its path that has no wildcard.
    exceptions: Vec<Option<PathBuf>>,
}

impl Glob {
    /// `None` if `name` has no wildcard.
    pub fn of(name: &str) -> Result<Option<Self>, String> {
        let compile = || Regex::new(&format!("(?s)^{}$", to_regex(name))).map(Self);
        let glob = name.contains(WILDCARDS).then(compile).transpose();
        glob.map_err(|_| format!("`{name}` is not a valid pattern"))
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        self.0.is_match(name.as_bytes())
    }
}

const WILDCARDS: [char; 3] = ['*', '?', '['];

impl Ignore {
    pub const FILE: &str = ".dockerignore";

    pub fn parse(text: &str) -> Checked<Self> {
        let (mut patterns, mut exceptions) = (Vec::new(), Vec::new());
        let lines = text.trim_start_matches('\u{feff}').lines();
        for line in lines.filter(|line| !line.starts_with('#')).map(str::trim) {
            let path = relative(Path::new(line.strip_prefix('!').unwrap_or(line).trim()));
            if !path.as_os_str().is_empty() {
                // A pattern that matches a folder matches all that is in it.
                patterns.push(format!("(?s)^{}(?:/|$)", to_regex(&path.to_string_lossy())));
                let fixed = path.iter().take_while(|it| !it.to_string_lossy().contains(WILDCARDS));
                exceptions.push(line.starts_with('!').then(|| fixed.collect()));
            }
        }
        let invalid = |_| format!("{} has a pattern that is not valid, or too many", Self::FILE);
        Ok(Self { patterns: RegexSet::new(patterns).map_err(invalid)?, exceptions })
    }

    /// The last pattern that matches decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let last = self.patterns.matches(path.as_os_str().as_bytes()).into_iter().next_back();
        last.is_some_and(|index| self.exceptions[index].is_none())
    }

    /// Whether an exception may bring back something in an excluded folder.
    pub fn may_keep_some_of(&self, folder: &Path) -> bool {
        let mut fixed = self.exceptions.iter().flatten();
        fixed.any(|fixed| fixed.starts_with(folder) || folder.starts_with(fixed))
    }
}

fn to_regex(pattern: &str) -> String {
    let (mut input, mut regex, mut in_class) = (pattern.chars().peekable(), String::new(), false);
    let literal = |c: char| regex::escape(&c.to_string());
    while let Some(next) = input.next() {
        match next {
            '\\' => regex += &literal(input.next().unwrap_or(next)),
            ']' if in_class => (in_class, regex) = (false, regex + "]"),
            '^' | '-' if in_class => regex.push(next),
            _ if in_class => regex += &literal(next),
            '[' => (in_class, regex) = (true, regex + "["),
            '?' => regex += "[^/]",
            '*' if input.next_if_eq(&'*').is_none() => regex += "(?-u:[^/])*",
            '*' if input.next_if_eq(&'/').is_some() => regex += "(?:(?-u:.)*/)?",
            '*' => regex += "(?-u:.)*",
            _ => regex += &literal(next),
        }
    }
    regex
}
