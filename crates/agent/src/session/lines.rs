//! What the agent types into a session's shell.
//!
//! Earlier commands may have left any options, aliases, functions and traps behind. So these lines lean on
//! syntax, which can't be redefined, and a backslash keeps aliases off the few commands in them. `&& _=`
//! after a command hides its failure from `set -e` and from an `ERR` trap, and leaves `$?` as it is.

use crate::{process::Tag, scratch::ScratchPath};

/// The status of a checked text that parses, in a shell that still obeys.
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
    /// Only an interactive shell outlives an interrupted command.
    pub(super) fn argv(self) -> &'static [&'static str] {
        match self {
            Self::Bash => &["bash", "--norc", "--noediting", "+H", "+m", "-i"],
            // On standard input proper, BusyBox takes the end of a background job for the end of input.
            Self::Posix => &["sh", "+m", "-i", "/dev/stdin"],
        }
    }

    /// The start-up files run as a command does, so they can neither read our lines nor hide our reports.
    pub(super) fn startup(self, sources: &[String]) -> String {
        let mut script = String::from(match self {
            Self::Bash => {
                "[ -r /etc/bash.bashrc ] && . /etc/bash.bashrc\n[ -r ~/.bashrc ] && . ~/.bashrc\n"
            }
            // ROCK's SDKs end each nohup command with it.
            Self::Posix => "command -v disown || disown() { :; }\n",
        });
        for path in sources {
            let (home, path) = path.strip_prefix("~/").map_or(("", &**path), |rest| ("~/", rest));
            let folder = if home.is_empty() && !path.contains('/') { "./" } else { home };
            let path = shlex::try_quote(path).unwrap_or_default();
            script += &format!("\\{} . {folder}{path} && _=\n", self.sourcer());
        }
        script
    }

    /// A plain SIGINT would end only the current program, and a trap on it would let the rest run.
    pub(super) fn setup(self) -> String {
        let (options, unless_untrapped) = match self {
            // Bash 4 does not survive a needless reset. Printing a trap to nowhere fails if there is one.
            Self::Bash => (
                "set +o history; history -c; unset HISTFILE MAILCHECK; ",
                r"\command trap -p INT >&- ||",
            ),
            Self::Posix => ("", ""),
        };
        let handler = format!(r#"{unless_untrapped} \command trap - INT; \command kill -INT "$$""#);
        format!("{options}trap '{{ {handler}; }} 2>/dev/null' {INTERRUPT}")
    }

    /// Sources a file in such a way that `set -e` holds inside it even before `&&`, and that an error in
    /// it does not end the shell.
    fn sourcer(self) -> &'static str {
        match self {
            Self::Bash => "builtin",
            Self::Posix => "command",
        }
    }

    /// Sources an [`unreachable`] script. It needs all that a command does, so it tests the shell too.
    pub(super) fn check(self, file: &ScratchPath, text: &str) -> String {
        // After an error inside `$( )`, `${ ; }` or an array, bash goes on to run the file's next line,
        // unless it is in a subshell. Other texts are spared the fork.
        let nests = text.contains('(') || text.split("${").skip(1).any(starts_a_list);
        let source = match self == Self::Bash && nests {
            true => format!(r"(\command . {file}) && _="),
            false => format!(r"\command . {file} && _="),
        };
        let source = shlex::try_quote(&source).unwrap_or_default();
        format!(r"\{} eval {source} {} && _=", self.sourcer(), self.set_aside())
    }

    /// Takes back what a command may have redefined, turned off or closed, of all that these lines need.
    pub(super) fn repair(self) -> String {
        const NEEDED: &str = "builtin command enable eval exec return";
        match self {
            Self::Bash => format!(
                r"\unset -f {NEEDED} && _=; \enable . {NEEDED} && _=; {{ _=; }} 3>&255 || \exec 255>/dev/null"
            ),
            Self::Posix => format!(r"\unset -f {NEEDED} && _="),
        }
    }

    /// Sources a [`script`], with the idle hooks back in place.
    pub(super) fn run(self, file: &ScratchPath) -> String {
        let put_back = |name| {
            format!(
                r"case ${{{name}:+1}}${{_sg{name}:+2}} in 2) {name}=$_sg{name}; \unset _sg{name};; esac; "
            )
        };
        let hooks: String = self.idle_hooks().iter().map(put_back).collect();
        format!(r"{hooks}\{} . {file} {} && _=", self.sourcer(), self.set_aside())
    }

    /// Redirections whose only purpose is that the shell gets its own streams back after the command.
    ///
    /// It keeps them on spare descriptors meanwhile, and can't go on if the command closes those. Bash takes
    /// them from 10 up, where scripts reach, unless the source is higher, as its own descriptor 255 is.
    fn set_aside(self) -> &'static str {
        match self {
            Self::Bash => "0<&255 1>&255 2>&255",
            Self::Posix => "</dev/null >|/dev/null 2>&1",
        }
    }

    /// Sets the idle hooks aside until the next [`Self::run`].
    pub(super) fn rest(self) -> String {
        let set_aside =
            |name| format!("case ${{{name}:+1}} in 1) _sg{name}=${name} {name}=;; esac; ");
        self.idle_hooks().iter().map(set_aside).collect()
    }

    /// Variables that make a shell run code, or log out, while it waits for a line.
    fn idle_hooks(self) -> &'static [&'static str] {
        match self {
            Self::Bash => &["PS1", "PS0", "PROMPT_COMMAND", "TMOUT"],
            Self::Posix => &["PS1"],
        }
    }
}

/// For a shell whose limits the agent may not set. Shells disagree on the option's letter.
pub(super) fn carry(tag: Tag) -> String {
    format!(r"\command ulimit -S -x {0} || \command ulimit -S -w {0} && _=; ", tag.0)
}

/// Makes the shell tell `$?` with no command at all: it fails to open a file, and complains by name.
pub(super) fn report(token: &str) -> String {
    format!(r#"! {{ _=; }} 3<"/dev/null/{token}$?:""#)
}

/// The status in the shell's complaint, once all of it has arrived.
pub(super) fn reported_status(said: &str, token: &str) -> Option<i32> {
    said.split(token).skip(1).find_map(|rest| rest.split_once(':')?.0.parse().ok())
}

/// The content of a command's file. The command sees `status` as `$?`.
pub(super) fn script(text: &str, redirections: &str, status: i32) -> String {
    let is_blank = |line: &str| matches!(line.trim_start().chars().next(), None | Some('#'));
    let set_status = match status == 0 || text.lines().all(is_blank) {
        true => String::new(),
        false => format!(
            r"{{ _sg() {{ \unset -f _sg; \return {status}; }}; \_sg && _=; }} {NO_OUTPUT}; "
        ),
    };
    // All on the text's first line, so that its lines keep their numbers.
    format!(r"\exec </dev/null {redirections}; {set_status}{text}")
}

/// A script that has the shell parse `text` and run none of it. The text stands in two kinds of bracket,
/// since a stray closing one would fit either alone.
pub(super) fn unreachable(text: &str) -> String {
    let branches = format!("0) \\return {PARSED} && _=;; 1) {{ :\n{text}\n}}; ( :\n{text}\n)");
    let exec_is_broken = r"\exec </dev/null 2>|/dev/null >&-; { _=; } 3>&1";
    format!("{exec_is_broken} || case 0 in {branches} esac\n")
}

fn starts_a_list(after_brace: &str) -> bool {
    after_brace.starts_with([' ', '\t', '\n', '|', '\\'])
}
