//! The command line of `serve`.

use std::{
    error::Error,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    path::PathBuf,
    time::Duration,
};

pub(crate) struct Options {
    pub listener: Option<OwnedFd>,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub state_dir: PathBuf,
    pub oom_counter: Option<OwnedFd>,
    /// How long to wait for the first `Configure`.
    pub deadline: Option<Duration>,
}

impl Options {
    pub(crate) fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self {
            listener: None,
            port: None,
            user: None,
            state_dir: "/.sandgate".into(),
            oom_counter: None,
            deadline: None,
        };
        while let Some(flag) = arguments.next() {
            let value = arguments.next().ok_or_else(|| format!("{flag} needs a value"))?;
            options.set(&flag, &value).map_err(|error| format!("{flag} {value}: {error}"))?;
        }
        Ok(options)
    }

    fn set(&mut self, flag: &str, value: &str) -> Result<(), Box<dyn Error>> {
        match flag {
            "--listen-fd" => self.listener = Some(inherited(value.parse()?)?),
            "--listen-port" => self.port = Some(value.parse()?),
            "--user" => self.user = Some(value.to_owned()).filter(|user| !user.is_empty()),
            "--state-dir" => self.state_dir = std::path::absolute(value)?,
            "--oom-counter-fd" => self.oom_counter = Some(inherited(value.parse()?)?),
            "--deadline" => self.deadline = Some(Duration::try_from_secs_f64(value.parse()?)?),
            _ => return Err("no such option".into()),
        }
        Ok(())
    }
}

#[expect(unsafe_code)]
fn inherited(fd: RawFd) -> std::io::Result<OwnedFd> {
    // SAFETY: the descriptor is checked to be open, and whoever named it has handed it to this process.
    unsafe {
        match libc::fcntl(fd, libc::F_GETFD) {
            -1 => Err(std::io::Error::last_os_error()),
            _ => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}
