//! Work goes on, and happens once, when the link between gateway and sandbox drops.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use reqwest::Method;
use sandgate_harness::{Client, Events, Gateway, Sandbox, backend, eventually, json};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::Notify,
};

/// A sandbox whose link can be cut.
struct Rig {
    sandbox: Sandbox,
    /// Of a relay that stands in for a local sandbox's socket.
    scissors: Option<Arc<Notify>>,
    gateway: Gateway,
}

impl Rig {
    async fn new() -> Self {
        let mut gateway = Gateway::start().await;
        let id = json!(gateway.sandbox().await.id);
        let mut scissors = None;
        if backend() == "local" {
            gateway.kill();
            scissors = Some(interpose(&find_socket(&gateway.data_dir()).unwrap()));
            gateway.restart();
        }
        Self { sandbox: Client::new(&gateway.url).attach(&id), scissors, gateway }
    }

    async fn cut(&self) {
        let kill_bridge = r#"for p in /proc/[0-9]*; do
            [ "$(tr '\0' '\n' < $p/cmdline | sed 1d)" = connect ] && kill -9 ${p#/proc/} && echo cut
        done; true"#;
        match (&self.scissors, self.gateway.e2b_stand_in()) {
            (Some(scissors), _) => scissors.notify_waiters(),
            (_, Some(stand_in)) => stand_in.proxy.drop_links(None),
            _ => assert_eq!(self.sandbox.sh(kill_bridge).await, "cut"),
        }
    }
}

fn find_socket(folder: &Path) -> Option<PathBuf> {
    let entries: Vec<_> = fs::read_dir(folder).ok()?.flatten().collect();
    let kind = |entry: &fs::DirEntry| entry.file_type().unwrap();
    let here = entries.iter().find(|entry| kind(entry).is_socket()).map(fs::DirEntry::path);
    let mut folders = entries.iter().filter(|entry| kind(entry).is_dir());
    here.or_else(|| folders.find_map(|entry| find_socket(&entry.path())))
}

fn interpose(socket: &Path) -> Arc<Notify> {
    // Short names, since a socket's path may have only 107 bytes.
    let folder = tempfile::tempdir().unwrap();
    let (real, relay) = (folder.path().join("real"), folder.path().join("relay"));
    let listener = UnixListener::bind(&relay).unwrap();
    fs::rename(socket, &real).unwrap();
    fs::rename(relay, socket).unwrap();

    let scissors = Arc::new(Notify::new());
    let cuts = scissors.clone();
    tokio::spawn(async move {
        let _folder = folder;
        while let Ok((mut gateway, _)) = listener.accept().await {
            let cut = cuts.clone().notified_owned();
            let mut agent = UnixStream::connect(&real).await.unwrap();
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut gateway, &mut agent) => {}
                    () = cut => {}
                }
            });
        }
    });
    scissors
}

#[tokio::test]
async fn a_step_that_is_under_way_is_collected_and_not_repeated() {
    let rig = Rig::new().await;
    let command = "echo x >> /tmp/n; until [ -e /tmp/go ]; do sleep 0.05; done";
    let actions = json!([{"exec": {"command": command}}, {"read": {"path": "/tmp/n"}}]);
    let interfere = async {
        eventually("it began", async || rig.sandbox.read("/tmp/n").await.status == 200).await;
        rig.cut().await;
        rig.sandbox.write("/tmp/go", "").await.ok();
    };
    let (step, ()) =
        tokio::join!(rig.sandbox.post("/steps", json!({"actions": actions})), interfere);
    assert_eq!(step.ok()["results"][1]["read"]["content"], "x\n");
}

#[tokio::test]
async fn streams_go_on_with_nothing_lost_or_repeated() {
    let rig = Rig::new().await;
    let sandbox = &rig.sandbox;
    sandbox.sh("mkdir /tmp/w").await;
    let command = "while read n; do mkdir /tmp/w/$n; echo $n; done";
    sandbox.post("/processes", json!({"command": command, "stdin": true, "tag": "t"})).await.ok();
    let mut output = Events::open(sandbox.request(Method::GET, "/processes/tag:t/events")).await;
    let mut changes = Events::open(sandbox.request(Method::GET, "/changes?path=/tmp/w")).await;
    changes.next().await;

    for round in 0..5 {
        let line = format!("{round}\n");
        let input = sandbox.post("/processes/tag:t/input", json!({"data": line}));
        tokio::join!(input, rig.cut()).0.ok();
        assert_eq!(output.stdout_until("\n").await.0, line);
        assert_eq!(changes.next().await.data["path"], line.trim());
    }
    sandbox.get("/ports/8000/http/").await.problem(502, "port_closed");
}
