//! What holds for a local sandbox, whoever runs the gateway.

pub(crate) mod container;
pub(crate) mod copies;
pub(crate) mod isolation;
pub(crate) mod lifecycle;

use std::{fs, path::PathBuf};

use sandgate_harness::{Gateway, Sandbox};

/// Makes a test of each check, on a gateway from `$builder`.
macro_rules! every_check {
    ($builder:expr) => {
        every_check!($builder;
            isolation::the_machines_files_are_out_of_sight,
            isolation::sandboxes_share_nothing,
            isolation::the_gateway_is_out_of_reach,
            isolation::root_has_no_power_over_the_kernel,
            isolation::root_can_set_up_a_task,
            isolation::a_command_cannot_outgrow_the_memory_limit,
            container::a_sandbox_sees_its_own_size_and_runs_on_every_core,
            container::it_has_what_docker_puts_in_a_container,
            container::an_archive_unpacks_whoever_owns_its_files,
            lifecycle::a_pause_stops_every_process_and_outlives_the_gateway,
            lifecycle::a_restart_keeps_the_files_and_no_process,
            lifecycle::a_stop_leaves_no_process_and_no_file,
            lifecycle::a_sandbox_killed_from_outside_is_reported_lost,
            copies::a_fork_has_the_files_exactly,
            copies::a_busy_sandbox_is_copied_as_it_was_at_one_instant,
            copies::a_snapshot_is_stored_once_and_goes_with_its_last_user,
        );
    };
    ($builder:expr; $($topic:ident::$check:ident,)*) => {$(
        #[tokio::test]
        async fn $check() {
            crate::checks::$topic::$check($builder.start().await).await;
        }
    )*};
}

/// What one of the local backend's folders holds.
fn stored(gateway: &Gateway, kind: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(gateway.data_dir().join("local").join(kind)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

pub(crate) fn folder_of(gateway: &Gateway, sandbox: &Sandbox) -> PathBuf {
    stored(gateway, "sandboxes")[0].join(&sandbox.id)
}

/// The agent's process id on the machine.
pub(crate) fn agent_of(gateway: &Gateway, sandbox: &Sandbox) -> i32 {
    fs::read_to_string(folder_of(gateway, sandbox).join("init")).unwrap().trim().parse().unwrap()
}
