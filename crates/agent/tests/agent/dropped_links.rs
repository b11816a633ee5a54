use std::{fs, io};

use futures::{StreamExt, TryStreamExt, stream};

use super::*;

#[tokio::test]
async fn a_command_outlives_its_link_and_runs_once() {
    let agent = Agent::start(&[]);
    let (link, wire) = agent.link().await;
    let mut call = script("echo x >>runs; until test -e go; do sleep 0.01; done; cat runs");
    let cut = async {
        eventually(|| agent.path("runs").exists()).await;
        wire.abort();
    };
    assert!(matches!(tokio::join!(link.call(&call), cut).0, Err(LinkError::Dropped(_))));
    eventually(|| link.is_closed()).await;

    let (next, _) = agent.link().await;
    assert_eq!(next.boot_id(), link.boot_id());
    assert_eq!(next.call(&Status { touch: false }).await.unwrap().idle_for, Duration::ZERO);
    fs::write(agent.path("go"), "").unwrap();
    call.once.first_sent = Some(Duration::from_secs(1));
    assert_eq!(next.call(&call).await.unwrap().stdout, "x\n");
}

#[tokio::test]
async fn a_result_that_made_room_for_others_is_unknown() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    let [unkeyed, mut keyed] = ["echo unkeyed", "echo keyed"].map(script);
    keyed.once.chosen_by_caller = true;
    link.call(&keyed).await.unwrap();
    link.call(&unkeyed).await.unwrap();
    for _ in 0..3 {
        link.call(&script("head -c 9000000 /dev/zero")).await.unwrap();
    }
    assert_eq!(refusal(link.call(&unkeyed).await), RefusalKind::OutcomeUnknown);
    assert_eq!(link.call(&keyed).await.unwrap().stdout, "keyed\n");
}

#[tokio::test]
async fn a_repeat_runs_only_if_it_cannot_have_been_forgotten() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    let repeat = || {
        let once = CallId { first_sent: Some(Duration::from_secs(3600)), ..once() };
        Execute { once, ..script("echo ran") }
    };
    let first = repeat();
    assert_eq!(link.call(&first).await.unwrap().stdout, "ran\n");

    let missing = || Execute { program: Program::Argv(vec!["no such".into()]), ..script("") };
    for _ in 0..4096 {
        link.call(&missing()).await.unwrap();
    }
    assert_eq!(refusal(link.call(&first).await), RefusalKind::OutcomeUnknown);
}

#[tokio::test]
async fn a_cut_upload_is_not_taken_for_a_whole_one() {
    let agent = Agent::start(&[]);
    let (link, wire) = agent.link().await;
    fs::create_dir(agent.path("folder")).unwrap();
    let entries = || agent.path("folder").read_dir().unwrap().count();
    let call = WriteFile { path: "folder/file".into(), user: None };
    let half = || stream::iter([Ok("half".into())]);

    let failing = half().chain(stream::iter([Err(io::Error::other("ours"))]));
    let result = link.exchange(&call, Some(failing.boxed())).await;
    assert!(matches!(result, Err(LinkError::Payload(error)) if error.to_string() == "ours"));
    assert_eq!(entries(), 0);

    let stalled = || link.exchange(&call, Some(half().chain(stream::pending()).boxed()));
    tokio::select! {
        _ = stalled() => panic!("the upload has no end"),
        () = eventually(|| entries() == 1) => {}
    }
    eventually(|| entries() == 0).await;

    let cut = async {
        eventually(|| entries() == 1).await;
        wire.abort();
    };
    assert!(matches!(tokio::join!(stalled(), cut).0, Err(LinkError::Dropped(_))));
    eventually(|| entries() == 0).await;
}

#[tokio::test]
async fn a_stalled_download_blocks_nothing_and_a_cut_one_fails() {
    let agent = Agent::start(&[]);
    let (link, wire) = agent.link().await;
    fs::File::create(agent.path("big")).unwrap().set_len(1 << 30).unwrap();
    let call = ReadFile { path: "big".into(), range: None };
    let mut stalled = Vec::new();
    for _ in 0..8 {
        stalled.push(link.exchange(&call, None).await.unwrap().1);
    }
    assert_eq!(link.call(&script("echo through")).await.unwrap().stdout, "through\n");

    wire.abort();
    for payload in stalled {
        assert!(payload.try_for_each(async |_| Ok(())).await.is_err());
    }
}
