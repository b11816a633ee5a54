//! Builds the lines that the agent sends to a session's shell.
//!
//! Earlier commands may have set any options, aliases, functions and traps. So these lines rely on
//! syntax, which cannot be redefined, and a backslash disables aliases for the few commands in
//! them. `&& _=` after a command hides its failure from `set -e` and from an `ERR` trap, and leaves
//! `$?` unchanged.

use rustix::process::Resource;

use crate::{process::Tag, scratch::ScratchPath};

/// The status that a syntax check returns if the text parses and the shell still works.
pub(super) const PARSED: i32 = 77;

/// A real-time signal that no program is likely to use.
pub(super) const INTERRUPT: i32 = 61;

pub(super) const NO_OUTPUT: &str = ">|/dev/null 2>&1";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Bash,
    Posix,
}

impl Dialect {
    /// The shell is interactive, because only an interactive shell survives an interrupted command.
    pub(super) fn argv(self) -> &'static [&'static str] {
        match self {
            Self::Bash => &["bash", "--norc", "--noediting", "+H", "+m", "-i"],
            // When it reads standard input directly, BusyBox mistakes the end of a background job
            // for the end of input.
            Self::Posix => &["sh", "+m", "-i", "/dev/stdin"],
        }
    }

    /// Returns a script that sources the start-up files. It runs like any command, so those files
    /// can neither read the agent's lines nor hide the status reports.
    pub(super) fn startup(self, sources: &[String]) -> String {
        let mut script = String::from(match self {
            Self::Bash => {
                "[ -r /etc/bash.bashrc ] && . /etc/bash.bashrc\n[ -r ~/.bashrc ] && . ~/.bashrc\n"
            }
            // ROCK's SDKs end each nohup command with `disown`, which POSIX shells lack.
            Self::Posix => "command -v disown || disown() { :; }\n",
        });
        for path in sources {
            let (home, path) = path.strip_prefix("~/").map_or(("", &**path), |rest| ("~/", rest));
            let folder = if home.is_empty() && !path.contains('/') { "./" } else { home };
            let path = shlex::try_quote(path).unwrap_or_default();
            script += &format!("\\{} . {folder}{path} && _=\n", self.source_prefix());
        }
        script
    }

    /// Returns a script that sets the trap for [`INTERRUPT`]. A plain SIGINT would end only the
    /// current program, and a trap on SIGINT would let the rest of the command run.
    pub(super) fn setup(self) -> String {
        let (options, unless_untrapped) = match self {
            // Bash 4 does not survive resetting a trap that is not set. Printing the trap to a
            // closed descriptor fails only if it is set.
            Self::Bash => (
                "set +o history; history -c; unset HISTFILE MAILCHECK; ",
                r"\command trap -p INT >&- ||",
            ),
            Self::Posix => ("", ""),
        };
        let handler = format!(r#"{unless_untrapped} \command trap - INT; \command kill -INT "$$""#);
        format!("{options}trap '{{ {handler}; }} 2>/dev/null' {INTERRUPT}")
    }

    /// Returns the prefix for `.` with which `set -e` applies inside the sourced file even before
    /// `&&`, and with which an error in the file does not end the shell.
    fn source_prefix(self) -> &'static str {
        match self {
            Self::Bash => "builtin",
            Self::Posix => "command",
        }
    }

    /// Returns a line that sources a [`parse_only_script`]. The line uses the same builtins as a
    /// real command, so it also tests that the shell works.
    pub(super) fn check(self, file: &ScratchPath, text: &str) -> String {
        // After an error inside `$( )`, `${ ; }` or an array, bash runs the file's next line,
        // unless it is in a subshell. Other texts skip the subshell to save a fork.
        let nests = text.contains('(') || text.split("${").skip(1).any(starts_a_list);
        let source = match self == Self::Bash && nests {
            true => format!(r"(\command . {file}) && _="),
            false => format!(r"\command . {file} && _="),
        };
        let source = shlex::try_quote(&source).unwrap_or_default();
        format!(r"\{} eval {source} {} && _=", self.source_prefix(), self.saving_redirections())
    }

    /// Returns a line that restores the builtins and the descriptor that this protocol needs, in
    /// case a command redefined, disabled or closed them.
    pub(super) fn repair(self) -> String {
        const NEEDED: &str = "builtin command enable eval exec return";
        match self {
            Self::Bash => format!(
                r"\unset -f {NEEDED} && _=; \enable . {NEEDED} && _=; {{ _=; }} 3>&255 || \exec 255>/dev/null"
            ),
            Self::Posix => format!(r"\unset -f {NEEDED} && _="),
        }
    }

    /// Returns a line that restores the idle hooks and sources a [`script`].
    pub(super) fn run(self, file: &ScratchPath) -> String {
        let put_back = |name| {
            format!(
                r"case ${{{name}:+1}}${{_sg{name}:+2}} in 2) {name}=$_sg{name}; \unset _sg{name};; esac; "
            )
        };
        let hooks: String = self.idle_hooks().iter().map(put_back).collect();
        format!(r"{hooks}\{} . {file} {} && _=", self.source_prefix(), self.saving_redirections())
    }

    /// Returns redirections whose only purpose is to make the shell restore its own streams after
    /// the command.
    ///
    /// The shell saves the streams on spare descriptors, and breaks if the command closes those.
    /// Bash picks them from 10 up, which scripts also use, unless the redirection's source is
    /// higher, as its own descriptor 255 is.
    fn saving_redirections(self) -> &'static str {
        match self {
            Self::Bash => "0<&255 1>&255 2>&255",
            Self::Posix => "</dev/null >|/dev/null 2>&1",
        }
    }

    /// Returns commands that clear the idle hooks until the next [`Self::run`].
    pub(super) fn suspend_idle_hooks(self) -> String {
        let set_aside =
            |name| format!("case ${{{name}:+1}} in 1) _sg{name}=${name} {name}=;; esac; ");
        self.idle_hooks().iter().map(set_aside).collect()
    }

    /// Idle hooks are the variables that make a shell run code, or log out, while it waits for a
    /// line.
    fn idle_hooks(self) -> &'static [&'static str] {
        match self {
            Self::Bash => &["PS1", "PS0", "PROMPT_COMMAND", "TMOUT"],
            Self::Posix => &["PS1"],
        }
    }
}

/// Makes the shell set its own tag, for when the agent may not set the shell's limits.
pub(super) fn set_tag(tag: Tag) -> String {
    if tag.resource == Resource::Rss {
        return format!(r"\command ulimit -S -m {} && _=; ", tag.value / 1024);
    }
    // Shells use different letters for the limit on file locks.
    format!(r"\command ulimit -S -x {0} || \command ulimit -S -w {0} && _=; ", tag.value)
}

/// Makes the shell report `$?` without running any command: it fails to open a file whose name
/// contains the status, and prints that name in its error.
pub(super) fn report(token: &str) -> String {
    format!(r#"! {{ _=; }} 3<"/dev/null/{token}$?:""#)
}

/// Extracts the status from the shell's error output. Returns `None` until the whole report has
/// arrived.
pub(super) fn reported_status(printed: &str, token: &str) -> Option<i32> {
    printed.split(token).skip(1).find_map(|rest| rest.split_once(':')?.0.parse().ok())
}

/// Returns the content of the file that runs a command. The command sees `status` as `$?`.
pub(super) fn script(text: &str, redirections: &str, status: i32) -> String {
    let is_blank = |line: &str| matches!(line.trim_start().chars().next(), None | Some('#'));
    let set_status = match status == 0 || text.lines().all(is_blank) {
        true => String::new(),
        false => format!(
            r"{{ _sg() {{ \unset -f _sg; \return {status}; }}; \_sg && _=; }} {NO_OUTPUT}; "
        ),
    };
    // The prefix goes on the text's first line, so that line numbers in error messages stay right.
    format!(r"\exec </dev/null {redirections}; {set_status}{text}")
}

/// Returns a script that makes the shell parse `text` without running it. The text appears twice,
/// in braces and in parentheses, because a stray closing bracket could match either kind alone.
pub(super) fn parse_only_script(text: &str) -> String {
    let branches = format!("0) \\return {PARSED} && _=;; 1) {{ :\n{text}\n}}; ( :\n{text}\n)");
    let exec_is_broken = r"\exec </dev/null 2>|/dev/null >&-; { _=; } 3>&1";
    format!("{exec_is_broken} || case 0 in {branches} esac\n")
}

fn starts_a_list(after_brace: &str) -> bool {
    after_brace.starts_with([' ', '\t', '\n', '|', '\\'])
}
