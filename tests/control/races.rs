//! Two things that happen to one sandbox at once.

use futures::future::join_all;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use sandgate_backends::{BackendError, Health};
use sandgate_control::{Error, Fork};
use sandgate_harness::eventually;
use sandgate_model::{EndReason, Keeps, MachineState, Phase, Start};

use crate::{
    Database, image, request, restartable,
    scripted::{Operation, Scripted},
};

const STOPPED: Phase = Phase::Ended(EndReason::Requested);

#[tokio::test]
async fn a_stop_cancels_a_start_without_waiting_for_the_backend() {
    let (database, backend) = (Database::new(), Scripted::default());
    let (replica, create) =
        (database.replica(&backend).await, backend.hold_next(Operation::Create));
    let id = replica.begin(request()).await;
    create.reached().await;

    let stopped = replica.stop(&id).await;
    assert_eq!((stopped.phase, stopped.machine), (STOPPED, MachineState::Removed));
    assert_eq!((database.open_intervals().await, database.places_held().await), (0, 0));
}

#[tokio::test]
async fn a_machine_that_appears_after_another_replicas_stop_is_removed() {
    let (database, backend) = (Database::new(), Scripted::default());
    let (starter, stopper) = (database.replica(&backend).await, database.replica(&backend).await);
    let create = backend.hold_next(Operation::Create);
    let id = starter.begin(request()).await;
    create.reached().await;
    stopper.stop(&id).await;

    drop(create);
    assert_eq!(starter.settled(&id).await.phase, STOPPED);
    assert_eq!((backend.calls(Operation::Destroy).len(), backend.machines()), (2, vec![]));
}

#[tokio::test]
async fn a_resume_that_another_replica_gave_up_leaves_the_machine_paused() {
    let (database, backend) = (Database::new(), Scripted::default());
    let (slow, other) = (database.replica(&backend).await, database.replica(&backend).await);
    let id = slow.run(request()).await;
    slow.pauses.pause(&slow.admin, &id, Keeps::Files).await.unwrap();
    let resume = backend.hold_next(Operation::Resume);

    let take_over = async {
        resume.reached().await;
        database.let_leases_lapse().await;
        other.jobs.start();
        assert_eq!(other.settled(&id).await.phase, Phase::Paused);
        drop(resume);
    };
    let (resumed, ()) = tokio::join!(slow.pauses.resume(&slow.admin, &id), take_over);
    assert!(matches!(resumed, Err(Error::WrongState { .. })));
    assert_eq!((backend.machines(), database.open_intervals().await), (vec![Health::Paused], 0));
}

#[tokio::test]
async fn a_failed_resume_or_restart_keeps_the_files_however_long_the_history_is() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replica = database.replica(&backend).await;
    let (admin, id) = (&replica.admin, replica.run(restartable()).await);
    replica.pauses.pause(admin, &id, Keeps::Files).await.unwrap();
    for _ in 0..40 {
        backend.fail_next(Operation::Resume, BackendError::permanent("no"));
        replica.pauses.resume(admin, &id).await.unwrap_err();
    }
    assert_eq!(replica.settled(&id).await.phase, Phase::Paused);

    replica.stop(&id).await;
    backend.fail_next(Operation::Resume, BackendError::permanent("no"));
    replica.pauses.restart(admin, &id).await.unwrap();
    assert_eq!(replica.settled(&id).await.possible_start(), Some(Start::Restart));
    assert_eq!((backend.machines(), database.open_intervals().await), (vec![Health::Paused], 0));
}

#[tokio::test]
async fn racing_resumes_start_the_machine_once() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replicas = [database.replica(&backend).await, database.replica(&backend).await];
    let id = replicas[0].run(request()).await;
    replicas[0].pauses.pause(&replicas[0].admin, &id, Keeps::Files).await.unwrap();

    let resumes = replicas.iter().cycle().take(8).map(|it| it.pauses.resume(&it.admin, &id));
    assert!(join_all(resumes).await.iter().all(Result::is_ok));
    assert_eq!((backend.calls(Operation::Resume).len(), database.open_intervals().await), (1, 1));
}

#[tokio::test]
async fn a_pause_that_finishes_after_a_stop_does_not_undo_it() {
    let (database, backend) = (Database::new(), Scripted::default());
    let (pauser, stopper) = (database.replica(&backend).await, database.replica(&backend).await);
    let (id, pause) = (pauser.run(restartable()).await, backend.hold_next(Operation::Pause));

    let stop = async {
        pause.reached().await;
        stopper.stop(&id).await;
        drop(pause);
    };
    let (paused, ()) = tokio::join!(pauser.pauses.pause(&pauser.admin, &id, Keeps::Files), stop);
    assert!(matches!(paused, Err(Error::WrongState { .. })));
    assert_eq!(pauser.settled(&id).await.phase, STOPPED);
}

#[tokio::test]
async fn a_stop_does_not_wait_for_a_commit_and_the_commit_still_succeeds() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replica = database.replica(&backend).await;
    let (id, push) = (replica.run(request()).await, backend.hold_next(Operation::Commit));

    let stop = async {
        push.reached().await;
        replica.stop(&id).await;
        assert_eq!(backend.machines(), []);
        drop(push);
    };
    let (commit, ()) = tokio::join!(replica.commits.push(&replica.admin, &id, image()), stop);
    assert_eq!((commit.unwrap().error, backend.snapshots()), (None, 0));
}

#[tokio::test]
async fn a_snapshot_that_fails_leaves_nothing() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replica = database.replica(&backend).await;
    let id = replica.run(request()).await;
    backend.fail_next(Operation::Snapshot, BackendError::undetermined("no answer"));

    replica.snapshots.take(&replica.admin, &id, Keeps::Files).await.unwrap_err();
    assert_eq!(
        (replica.snapshots.list(&replica.admin).await.unwrap(), backend.snapshots()),
        (vec![], 0)
    );
}

#[tokio::test]
async fn a_removal_that_fails_holds_its_place_until_a_check_repeats_it() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replica = database.replica_with(&[&backend], Some(1)).await;
    let first = replica.run(request()).await;
    backend.fail_next(Operation::Destroy, BackendError::undetermined("no answer"));
    replica.stop(&first).await;
    let second = replica.starts.start(&replica.admin, request()).await.unwrap();
    assert_eq!((second.phase, database.open_intervals().await), (Phase::Queued(Start::Create), 0));

    database.let_leases_lapse().await;
    replica.jobs.start();
    assert_eq!(replica.settled(&second.id).await.phase, Phase::Running);
    assert_eq!(backend.machines(), [Health::Running]);
}

#[tokio::test]
async fn a_start_moves_on_and_leaves_no_machine_behind() {
    let (database, full, spare) = (Database::new(), Scripted::default(), Scripted::default());
    let replica = database.replica_with(&[&full, &spare], None).await;
    full.fail_next(Operation::Create, BackendError::no_capacity("full"));

    let id = replica.run(request()).await;
    assert_eq!(full.calls(Operation::Destroy), [id.to_string()]);
    assert_eq!((spare.machines(), database.open_intervals().await), (vec![Health::Running], 1));
}

#[tokio::test]
async fn another_nodes_sandbox_can_be_stopped_and_its_own_gateway_removes_it() {
    let (database, here, there) =
        (Database::new(), Scripted::on_one_node(), Scripted::on_one_node());
    let (owner, other) = (database.replica(&here).await, database.replica(&there).await);
    let id = owner.run(request()).await;
    let paused = other.pauses.pause(&other.admin, &id, Keeps::Files).await;
    assert!(matches!(paused, Err(Error::Elsewhere(_))));

    assert_eq!((other.stop(&id).await.phase, database.open_intervals().await), (STOPPED, 0));
    owner.jobs.start();
    eventually("its place is free", async || database.places_held().await == 0).await;
    assert_eq!((here.machines(), there.calls(Operation::Destroy)), (vec![], vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn random_calls_through_two_replicas_leave_nothing_behind() {
    let (database, backend) = (Database::new(), Scripted::default());
    let replicas = [database.replica(&backend).await, database.replica(&backend).await];
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..40 {
        let id = replicas[0].begin(if random.random() { restartable() } else { request() }).await;
        for _ in 0..4 {
            let calls =
                [0; 3].map(|_| (&replicas[random.random_range(0..2)], random.random_range(0..8)));
            let calls = calls.map(async |(replica, call)| {
                let (admin, fork) = (&replica.admin, Fork { count: 1, ..Fork::default() });
                match call {
                    0 | 1 => replica.pauses.pause(admin, &id, Keeps::Files).await.err(),
                    2 | 3 => replica.pauses.resume(admin, &id).await.err(),
                    4 => replica.pauses.restart(admin, &id).await.err(),
                    5 => replica.stops.stop(admin, &id).await.err(),
                    6 => replica.stops.discard(admin, &id).await.err(),
                    _ => replica.forks.fork(admin, &id, fork).await.err(),
                }
            });
            for error in join_all(calls).await.into_iter().flatten() {
                let is_refusal = matches!(
                    error,
                    Error::WrongState { .. } | Error::Conflict(_) | Error::Backend(_)
                );
                assert!(is_refusal, "{error:?}");
            }
        }
    }

    let replica = &replicas[0];
    let all =
        replica.records.list(&replica.admin, Default::default(), &sandgate_control::Page::ALL);
    for sandbox in all.await.unwrap() {
        replica.stops.remove(&replica.admin, &sandbox.id).await.unwrap();
    }
    eventually("no machine is left", async || backend.machines().is_empty()).await;
    eventually("no place is held", async || database.places_held().await == 0).await;
    assert_eq!((database.open_intervals().await, backend.snapshots()), (0, 0));
}
