//! The saved variables, and a state folder that the workload has damaged.

use std::fs;

use super::*;

/// Each command leaves something at `$p` that the agent did not put there.
const DAMAGE: [&str; 9] = [
    "true",
    "echo junk >$p",
    r"printf '\201\246FORGED\241x' >$p",
    r"printf '\201\241A\241\000' >$p",
    "mkfifo $p",
    "mkdir -p $p/inner",
    "mkfifo -m 600 pipe; ln -s $PWD/pipe $p",
    "ln -s /dev/zero $p",
    "truncate -s 1T $p",
];
const PLACES: [&str; 7] = [
    "state",
    "state/env",
    "state/env.new",
    "state/commands",
    "state/sessions",
    "state/sessions/1",
    "state/run",
];

fn env(pairs: &[(&str, &str)]) -> Env {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

async fn configure(link: &Link, callers: &[(&str, &str)], defaults: &[(&str, &str)]) {
    let call = Configure {
        env: env(&[callers, defaults].concat()),
        defaults: env(defaults).into_keys().collect(),
        idle_timeout: Duration::MAX,
        lifetime_left: Duration::MAX,
        grace: Duration::ZERO,
        cpus: None,
        memory_bytes: None,
        disk_bytes: None,
    };
    link.call(&call).await.unwrap();
}

async fn restart(mut agent: Agent) -> (Agent, Link) {
    agent.process.kill().await.unwrap();
    let agent = Agent::start_in(agent.folder, &[]);
    let (link, _) = agent.link().await;
    (agent, link)
}

async fn output(link: &Link, text: &str) -> String {
    let outcome = link.call(&script(text)).await.unwrap();
    assert_eq!(outcome.ending, Ending::Exited(0), "{text}: {:?}", outcome.stderr);
    String::from_utf8(outcome.stdout.into()).unwrap()
}

async fn damage(link: &Link, place: &str, command: &str) {
    output(link, &format!("p={place}; rm -rf $p pipe; mkdir -p $(dirname $p); {command}")).await;
}

/// Uses every part of the state folder: the variables, the list of ids and the session markers.
async fn assert_usable(link: &Link, value: &str) {
    configure(link, &[("B", value)], &[]).await;
    let call = RunInSession {
        once: CallId { chosen_by_caller: true, ..once() },
        open_with: Some(SessionOptions::default()),
        ..sessions::command(value, "echo $B")
    };
    assert_eq!(link.call(&call).await.unwrap().stdout, format!("{value}\n"));
    link.call(&CloseSession { name: value.into() }).await.unwrap();
}

#[tokio::test]
async fn a_default_replaces_an_earlier_default_but_not_a_callers_value() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    configure(&link, &[("A", "caller")], &[("B", "old"), ("C", "old")]).await;
    // The value stays the same, but it now belongs to the caller.
    configure(&link, &[("C", "old")], &[]).await;

    let (_agent, link) = restart(agent).await;
    configure(&link, &[], &[("A", "new"), ("B", "new"), ("C", "new")]).await;
    assert_eq!(output(&link, "echo $A $B $C").await, "caller new old\n");
    assert_eq!(link.call(&SaveVariables {}).await.unwrap(), env(&[("A", "caller"), ("C", "old")]));
}

#[tokio::test]
async fn older_and_newer_agents_read_each_others_variables() {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("state")).unwrap();
    fs::write(folder.path().join("state/env"), b"\x81\xa1A\xa3old").unwrap();
    let agent = Agent::start_in(folder, &[]);
    let (link, _) = agent.link().await;
    configure(&link, &[], &[("A", "new"), ("B", "new")]).await;
    assert_eq!(output(&link, "echo $A $B").await, "old new\n");

    let saved: Env = rmp_serde::from_slice(&fs::read(agent.path("state/env")).unwrap()).unwrap();
    assert_eq!(saved, env(&[("A", "old"), ("B", "new")]));
}

#[tokio::test]
async fn saving_repairs_the_variables() {
    let link_to_folder = "mkdir -p other; ln -s $PWD/other $p";
    for place in &PLACES[..3] {
        for command in DAMAGE.into_iter().chain([link_to_folder]) {
            for callers in [&[("A", "1")][..], &[]] {
                let agent = Agent::start(&[]);
                let (link, _) = agent.link().await;
                configure(&link, callers, &[]).await;
                damage(&link, place, command).await;
                assert_eq!(link.call(&SaveVariables {}).await.unwrap(), env(callers));
                let exists = |name| agent.path(name).symlink_metadata().is_ok();
                let found = (exists("state/env"), exists("state/env.new"));
                assert_eq!(found, (!callers.is_empty(), false), "{place}: {command}");
                assert!(!agent.path("state").is_symlink());

                let (_agent, link) = restart(agent).await;
                let loaded = link.call(&SaveVariables {}).await.unwrap();
                assert_eq!(loaded, env(callers), "{place}: {command}");
            }
        }
    }
}

#[tokio::test]
async fn saving_replies_even_if_the_write_fails() {
    let agent = Agent::start(&["--state-dir", "parent/state"]);
    let (link, _) = agent.link().await;
    configure(&link, &[("A", "1")], &[]).await;
    damage(&link, "parent", "echo junk >$p").await;
    assert_eq!(link.call(&SaveVariables {}).await.unwrap(), env(&[("A", "1")]));
}

#[tokio::test]
async fn saving_does_not_restart_the_idle_clock() {
    let agent = Agent::start(&[]);
    let (link, _) = agent.link().await;
    tokio::time::sleep(Duration::from_millis(200)).await;
    let idle_for = async || link.call(&Status { touch: false }).await.unwrap().idle_for;
    let before = idle_for().await;
    link.call(&SaveVariables {}).await.unwrap();
    assert!(idle_for().await >= before);
}

#[tokio::test]
async fn damage_stops_neither_the_running_agent_nor_the_next() {
    for place in PLACES {
        for command in DAMAGE {
            let check = async {
                let agent = Agent::start(&[]);
                let (link, _) = agent.link().await;
                damage(&link, place, command).await;
                assert_usable(&link, "before").await;
                damage(&link, place, command).await;
                let (_agent, link) = restart(agent).await;
                assert_usable(&link, "after").await;
            };
            let finished = tokio::time::timeout(Duration::from_secs(60), check).await;
            assert!(finished.is_ok(), "{place}: {command}");
        }
    }
}
