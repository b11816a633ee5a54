//! The sandbox agent: the static program inside every sandbox. It runs commands, keeps sessions and
//! transfers files for the gateway.
//!
//! It is single-threaded, because a typical call is a few system calls, which cost less than a
//! switch to another thread.

// Rust's usual start-up code reads `/proc/self/maps` to find the stack, which measurably slows
// every sandbox's start.
#![cfg_attr(not(test), no_main)]

mod account;
mod agent;
mod background;
mod blocking;
mod bridge;
mod buffers;
mod clock;
mod dedup;
mod dial;
mod disk;
mod environment;
mod execute;
mod files;
mod folders;
mod launcher;
mod layers;
mod limits;
mod listener;
mod oom;
mod options;
mod output;
mod pids;
mod pipe_mode;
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
mod users;
mod websocket_listener;
mod workspace;

use std::{error::Error, ffi::c_int};

use crate::{
    agent::Agent, listener::Listener, options::Options, routes::Router,
    websocket_listener::WebSocketListener,
};

const USAGE: &str = "usage: sandgate-agent connect
       sandgate-agent dial-kubernetes
       sandgate-agent serve [--listen-fd N | --listen-port N] [--user USER[:GROUP]] [--state-dir DIR]
                            [--deadline SECONDS]";

#[cfg_attr(not(test), unsafe(no_mangle))]
#[allow(unsafe_code, reason = "the C library calls this")]
extern "C" fn main() -> c_int {
    // SAFETY: the call takes plain numbers. It makes a write to a closed pipe an error, as in any
    // Rust program.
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
        Some("dial-kubernetes") => dial::kubernetes(),
        _ => Err(USAGE.into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(mut options: Options) -> Result<(), Box<dyn Error>> {
    let watchdog = options.watchdog.take();
    let agent = if let Some(port) = options.port {
        let Some(listener) = WebSocketListener::open(port, &options.state_dir).await? else {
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
    scheduling::request_short_time_slices();
    signals::listen();
    let arm_watchdog = || watchdog.iter().for_each(scheduling::arm_watchdog);
    arm_watchdog();
    let each_tick = || {
        arm_watchdog();
        agent.limits.exit_on_machine_oom();
    };
    let status = agent.clock.run_until_expired(each_tick).await;
    std::process::exit(status)
}
