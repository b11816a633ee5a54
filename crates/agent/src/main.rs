//! The static program inside every sandbox. It runs commands, keeps sessions and moves files for the gateway.
//!
//! One thread does all of it: a call is a few system calls, and handing it to another thread costs more.

// Rust's own start-up reads `/proc/self/maps` to find the stack, which is felt in every sandbox's start.
#![cfg_attr(not(test), no_main)]

mod account;
mod agent;
mod background;
mod blocking;
mod bridge;
mod buffers;
mod clock;
mod disk;
mod enrol;
mod environment;
mod execute;
mod files;
mod folders;
mod launcher;
mod ledger;
mod limits;
mod listener;
mod oom;
mod options;
mod output;
mod pids;
mod port;
mod process;
mod random;
mod readiness;
mod routes;
mod sandbox;
mod scheduling;
mod scratch;
mod session;
mod signals;
mod state_dir;
mod statistics;
mod step;
mod web;
mod workspace;

use std::{error::Error, ffi::c_int};

use crate::{agent::Agent, listener::Listener, options::Options, routes::Router, web::WebListener};

const USAGE: &str = "usage: sandgate-agent connect
       sandgate-agent serve [--listen-fd N | --listen-port N] [--user USER[:GROUP]] [--state-dir DIR]
                            [--deadline SECONDS]";

#[cfg_attr(not(test), unsafe(no_mangle))]
#[allow(unsafe_code, reason = "the C library calls this")]
extern "C" fn main() -> c_int {
    // SAFETY: it takes plain numbers. A closed pipe is then an error, as in any Rust program.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let Err(error) = run() else { return 0 };
    eprintln!("sandgate-agent: {error}");
    1
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    match arguments.next().as_deref() {
        Some("serve") => serve(Options::parse(arguments)?),
        Some("connect") => Ok(bridge::connect()?),
        _ => Err(USAGE.into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(mut options: Options) -> Result<(), Box<dyn Error>> {
    let watchdog = options.watchdog.take();
    let agent = if let Some(port) = options.port {
        let Some(listener) = WebListener::open(port, &options.state_dir).await? else {
            return Ok(());
        };
        let agent = Agent::start(options)?;
        tokio::spawn(listener.serve(Router(agent)));
        agent
    } else {
        let listener = Listener::open(options.listener.take())?;
        let agent = Agent::start(options)?;
        tokio::spawn(listener.serve(Router(agent)));
        agent
    };
    scheduling::ask_for_short_turns();
    signals::listen();
    let wind_up = || watchdog.iter().for_each(scheduling::wind_up);
    wind_up();
    let each_tick = || {
        wind_up();
        agent.limits.end_sandbox_if_a_process_was_lost();
    };
    let status = agent.clock.run_out(each_tick).await;
    std::process::exit(status)
}
