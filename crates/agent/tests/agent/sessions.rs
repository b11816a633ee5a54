use std::fs;

use super::*;

async fn open(link: &Link, name: impl ToString, options: SessionOptions) -> Result<(), LinkError> {
    link.call(&OpenSession { name: name.to_string(), options }).await
}

pub(super) fn command(name: impl ToString, command: &str) -> RunInSession {
    RunInSession {
        once: once(),
        name: name.to_string(),
        open_with: None,
        command: command.into(),
        merge_output: true,
        timeout: Some(Duration::from_secs(60)),
        output_cap: 1 << 20,
    }
}

async fn run(link: &Link, name: impl ToString, text: &str) -> String {
    String::from_utf8(link.call(&command(name, text)).await.unwrap().stdout.into()).unwrap()
}

#[tokio::test]
async fn options_shape_the_first_shell_and_every_later_one() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    fs::write(agent.path("it's a file"), "echo noise; SOURCED=$OWN").unwrap();
    let options = SessionOptions {
        without_image_env: true,
        env: Env::from([("OWN".into(), "own".into()), ("HOME".into(), "/no/home".into())]),
        startup_source: vec!["missing".into(), "it's a file".into()],
        ..Default::default()
    };
    assert_eq!(refusal(link.call(&command("a", "true")).await), RefusalKind::NotFound);
    open(&link, "a", options).await.unwrap();
    for _ in 0..2 {
        let text = "echo 1; echo 2 >&2; echo [$IMAGE] $SOURCED ${USER:+user}; ls -d /; exit";
        assert_eq!(run(&link, "a", text).await, "1\n2\n[] own user\n/\n");
    }
}

#[tokio::test]
async fn opening_again_replaces_only_a_session_that_a_command_opened() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    let open_with = Some(SessionOptions::default());
    link.call(&RunInSession { open_with, ..command("a", "A=1") }).await.unwrap();
    open(&link, "a", Default::default()).await.unwrap();
    assert_eq!(run(&link, "a", "echo [$A]; A=2").await, "[]\n");
    open(&link, "a", Default::default()).await.unwrap();
    assert_eq!(run(&link, "a", "echo [$A]").await, "[2]\n");
}

#[tokio::test]
async fn commands_run_in_the_order_of_their_arrival() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    open(&link, "a", Default::default()).await.unwrap();
    let replies = futures::future::join_all((0..50).map(|_| run(&link, "a", "echo $((n+=1))")));
    assert_eq!(replies.await, (1..=50).map(|n| format!("{n}\n")).collect::<Vec<_>>());
}

#[tokio::test]
async fn leaked_sessions_are_closed_but_their_jobs_live_on() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    let disposable = || SessionOptions { disposable: true, ..Default::default() };
    open(&link, "named", Default::default()).await.unwrap();
    for n in 0..64 {
        open(&link, n, disposable()).await.unwrap();
        if n == 1 {
            let job =
                "(for i in $(seq 600); do test -e go && break; sleep 0.1; done; echo; : >done) &";
            run(&link, n, job).await;
        }
    }
    run(&link, 0, "true").await;
    open(&link, 64, disposable()).await.unwrap();

    assert_eq!(refusal(link.call(&command(1, "true")).await), RefusalKind::NotFound);
    for kept in ["named", "0", "2"] {
        assert_eq!(run(&link, kept, ": >go; echo kept").await, "kept\n");
    }
    eventually(|| agent.path("done").exists()).await;
}

#[tokio::test]
async fn past_the_limit_a_session_is_refused() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    for n in 0..512 {
        open(&link, n, Default::default()).await.unwrap();
    }
    assert_eq!(refusal(open(&link, "more", Default::default()).await), RefusalKind::LimitReached);
    link.call(&CloseSession { name: "0".into() }).await.unwrap();
    open(&link, "more", Default::default()).await.unwrap();
}
