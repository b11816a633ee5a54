//! Parses the command line of the `serve` subcommand.

use std::{
    error::Error,
    fs::File,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    time::Duration,
};

use crate::state_dir::StateDir;

#[derive(Default)]
pub(crate) struct Options {
    pub listener: Option<OwnedFd>,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub state_dir: StateDir,
    /// How long to wait for the first `Configure`.
    pub deadline: Option<Duration>,

    // The local backend passes these descriptors. The modules `oom`, `pids`, `disk` and
    // `scheduling` describe them.
    pub keeper: Option<File>,
    pub watchdog: Option<File>,
    pub oom_counter: Option<File>,
    pub oom_events: Option<File>,
    pub outer_oom_events: Option<File>,
    pub all_pids: Option<File>,
    pub all_pids_max: Option<File>,
    pub all_pids_events: Option<File>,
}

impl Options {
    pub(crate) fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self { state_dir: StateDir::new("/.sandgate"), ..Self::default() };
        while let Some(flag) = arguments.next() {
            let value = arguments.next().ok_or_else(|| format!("{flag} needs a value"))?;
            options.set(&flag, &value).map_err(|error| format!("{flag} {value}: {error}"))?;
        }
        Ok(options)
    }

    /// An agent that listens on a port runs in its own virtual machine, and shares neither memory
    /// nor disk.
    pub(crate) fn shares_machine(&self) -> bool {
        self.port.is_none()
    }

    fn set(&mut self, flag: &str, value: &str) -> Result<(), Box<dyn Error>> {
        let file = || Ok::<_, Box<dyn Error>>(Some(inherited(value.parse()?)?.into()));
        match flag {
            "--listen-fd" => self.listener = Some(inherited(value.parse()?)?),
            "--listen-port" => self.port = Some(value.parse()?),
            "--user" => self.user = Some(value.to_owned()).filter(|user| !user.is_empty()),
            "--state-dir" => self.state_dir = StateDir::new(std::path::absolute(value)?),
            "--keeper-fd" => self.keeper = file()?,
            "--watchdog-fd" => self.watchdog = file()?,
            "--oom-counter-fd" => self.oom_counter = file()?,
            "--oom-events-fd" => self.oom_events = file()?,
            "--outer-oom-events-fd" => self.outer_oom_events = file()?,
            "--all-pids-fd" => self.all_pids = file()?,
            "--all-pids-events-fd" => self.all_pids_events = file()?,
            "--all-pids-max-fd" => self.all_pids_max = file()?,
            "--deadline" => self.deadline = Some(Duration::try_from_secs_f64(value.parse()?)?),
            _ => return Err("no such option".into()),
        }
        Ok(())
    }
}

#[expect(unsafe_code)]
fn inherited(fd: RawFd) -> std::io::Result<OwnedFd> {
    // SAFETY: the descriptor is checked to be open, and the parent process has passed its ownership
    // to this process.
    unsafe {
        match libc::fcntl(fd, libc::F_GETFD) {
            -1 => Err(std::io::Error::last_os_error()),
            _ => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}
