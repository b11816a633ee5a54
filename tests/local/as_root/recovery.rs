//! What a gateway that dies at a bad moment leaves for the next.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::setups;
use crate::checks::{agent_of, folder_of};

#[tokio::test]
async fn a_sandbox_that_was_held_for_a_snapshot_is_let_go() {
    let mut gateway = setups::user_with_one_id().start().await;
    let sandbox = gateway.sandbox().await;
    gateway.kill();
    fs::write(folder_of(&gateway, &sandbox).join("held"), "").unwrap();
    kill_process(Pid::from_raw(agent_of(&gateway, &sandbox)).unwrap(), Signal::STOP).unwrap();

    gateway.restart();
    assert_eq!(sandbox.sh("echo ok").await, "ok");
}
