//! The helper executable, which performs one [`Task`] for the local backend.

mod boot;
mod copy;
mod disk_use;
mod fd_passing;
mod keeper;
mod layer;
mod namespaces;
mod net;
mod signal;

use std::{env, fs::File, io, process::ExitCode};

use anyhow::{Context, Result};
use rustix::process::Signal;
use sandgate_jail::{Failure, Processes, Request, Task, entry, errno_of, remove_tree};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let failure = Failure { message: format!("{error:#}"), errno: errno_of(&*error) };
            eprint!("{}", failure.to_line());
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let request = env::args().nth(1).context("this program is started by sandgate")?;
    let Request { ids, task } = serde_json::from_str(&request)?;
    match task {
        Task::Probe => namespaces::become_root(ids),
        Task::Boot => boot::boot(ids),
        Task::Suspend { init, stop } => {
            signal::signal_all(init, if stop { Signal::STOP } else { Signal::CONT })
        }
        Task::MeasureDisk { folder, init } => {
            let changes = File::open(folder.join(entry::CHANGES))?;
            let processes = Processes::of(init);
            namespaces::join_user_namespace(init)?;
            let used = disk_use::measure(&changes, processes);
            Ok(serde_json::to_writer(io::stdout(), &[used.bytes, used.files])?)
        }
        Task::Copy { from, to } => {
            let (from, to) = (File::open(from)?, File::open(to)?);
            namespaces::become_root(ids)?;
            copy::serve(from.into(), to.into())
        }
        Task::UnpackLayer { folder, limit } => {
            namespaces::become_root(ids)?;
            Ok(layer::unpack(&folder, limit).map_err(Failure::of)?)
        }
        Task::PackLayer { left_out } => {
            namespaces::become_root(ids)?;
            Ok(layer::pack(&left_out).map_err(Failure::of)?)
        }
        Task::ProbeNetwork { plan } => Ok(net::probe(&plan)?),
        Task::AttachNetwork { plan, init } => Ok(net::attach(&plan, init)?),
        Task::Remove { tree } => {
            namespaces::become_root(ids)?;
            remove_tree(&tree).with_context(|| format!("cannot remove {}", tree.display()))
        }
    }
}
