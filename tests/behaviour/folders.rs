//! Folders, their entries, archives of them and their changes.

use reqwest::Method;
use sandgate_harness::{Events, Gateway, Reply, Sandbox, Value, json};
use tar::{EntryType, Header};

async fn call(sandbox: &Sandbox, method: Method, rest: &str) -> Reply {
    Reply::to(sandbox.request(method, rest)).await
}

async fn upload(sandbox: &Sandbox, query: &str, archive: Vec<u8>) -> Reply {
    Reply::to(sandbox.request(Method::PUT, &format!("/archive?{query}")).body(archive)).await
}

async fn paths(sandbox: &Sandbox, query: &str) -> Vec<Value> {
    let listing = sandbox.get(&format!("/folders?{query}")).await.ok();
    listing["entries"].as_array().unwrap().iter().map(|entry| entry["path"].clone()).collect()
}

/// Each entry is a kind, a name that is not checked, and a file's content or a link's target.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = Header::new_gnu();
        let (content, target) =
            if kind.is_symlink() || kind.is_hard_link() { ("", text) } else { (text, "") };
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[tokio::test]
async fn entries_are_described_and_listed_to_a_depth() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    assert_eq!(call(&sandbox, Method::PUT, "/folders?path=/tmp/w/a/b").await.status, 201);
    assert_eq!(call(&sandbox, Method::PUT, "/folders?path=/tmp/w/a/b/").await.status, 200);
    sandbox.sh("cd /tmp/w; echo hi > a/f; chmod 640 a/f; ln -s . loop; ln -s gone dead").await;
    call(&sandbox, Method::PUT, "/folders?path=/tmp/w/a/f").await.problem(409, "already_exists");

    let stat = async |path| sandbox.get(&format!("/files/stat?path=/tmp/w/{path}")).await;
    let file = stat("a/f").await.ok();
    assert_eq!(json!([file["kind"], file["size"], file["mode"]]), json!(["file", 3, "0640"]));
    assert_eq!(file["owner"], sandbox.sh("id -un").await);
    let (link, dead) = (stat("loop").await.ok(), stat("dead").await.ok());
    assert_eq!([&link["kind"], &link["link_target"], &dead["kind"]], ["folder", ".", "other"]);
    stat("missing").await.problem(404, "not_found_in_sandbox");

    let top = ["/tmp/w/a", "/tmp/w/dead", "/tmp/w/loop"];
    assert_eq!(paths(&sandbox, "path=/tmp/w/").await, top);
    let all = [top[0], "/tmp/w/a/b", "/tmp/w/a/f", top[1], top[2]];
    assert_eq!(paths(&sandbox, "path=/tmp/w&depth=99").await, all);
    sandbox.get("/folders?path=/tmp/w/a/f").await.problem(422, "invalid_request");
}

#[tokio::test]
async fn a_move_works_between_file_systems_and_out_of_the_image() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let rename = async |from: &str, to: &str| {
        sandbox.post("/files/move", json!({"from": from, "to": to})).await
    };
    sandbox.sh("mkdir -p /tmp/a/b; cd /tmp/a; echo hi > b/f; chmod 700 b/f; ln -s b/f l").await;
    rename("/tmp/a", "/tmp/a/b/c/d").await.problem(422, "invalid_request");
    rename("/tmp/a/b/f", "/tmp/a").await.problem(422, "invalid_request");
    rename("/tmp/missing", "/tmp/made/x").await.problem(404, "not_found_in_sandbox");

    assert_eq!(rename("/tmp/a/", "/dev/shm/new/a").await.ok()["kind"], "folder");
    let check = "cd /dev/shm/new/a; cat l; readlink l; stat -c %a b/f; ls b; ls -A .. /tmp | grep -x -e a -e made -e '.sand.*'";
    assert_eq!(sandbox.sh(check).await, "hi\nb/f\n700\nf\na");

    // Under an ordinary user's gateway, the `/usr` of `host` cannot be changed.
    let last_writable =
        "for it in /root/ /usr/share/*/; do [ -w $it ] && last=$it; done; echo $last";
    let from_image = sandbox.sh(last_writable).await;
    rename(&from_image, "/tmp/moved").await.ok();
    sandbox.sh(&format!("test -d /tmp/moved && ! test -e {from_image}")).await;
}

#[tokio::test]
async fn a_removal_takes_only_what_it_names() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let remove = async |query| call(&sandbox, Method::DELETE, &format!("/files?{query}")).await;
    sandbox.sh("mkdir -p /tmp/a/b; touch /tmp/a/b/f; ln -s a /tmp/link").await;
    for refused in ["path=/tmp/a", "path=&recursive=true", "path=/tmp/a/b/..&recursive=true"] {
        remove(refused).await.problem(422, "invalid_request");
    }
    remove("path=/tmp/link/&recursive=true").await.ok();
    sandbox.sh("test -f /tmp/a/b/f && ! test -L /tmp/link").await;
    remove("path=/tmp/a&recursive=true").await.ok();
    remove("path=/tmp/a").await.ok();
    sandbox.sh("! test -e /tmp/a").await;
}

#[tokio::test]
async fn a_folder_survives_a_round_trip_and_merges_with_what_is_there() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let long = "n".repeat(150);
    sandbox
        .sh(&format!(
            "mkdir -p /tmp/from/sub/empty /tmp/from/locked /tmp/to/sub; cd /tmp/from
             head -c 8000000 /dev/urandom > sub/big; echo a > 'é {long}'; echo b > locked/f
             echo new > run; chmod 751 run; chmod 555 locked; ln -s /nowhere/{long} link; mkfifo pipe
             echo old > /tmp/to/run; echo mine > /tmp/to/sub/mine"
        ))
        .await;
    let packed = sandbox.get("/archive?path=/tmp/from").await;
    packed.ok();
    assert_eq!(upload(&sandbox, "path=/tmp/to", packed.bytes).await.ok()["entries"], 8);

    assert_eq!(
        sandbox.sh("cat /tmp/to/sub/mine; rm /tmp/to/sub/mine /tmp/from/pipe").await,
        "mine"
    );
    let survey = "find . -exec stat -c '%N %a' {} + | sort; find . -type f -exec md5sum {} + | sort; stat -c %Y run";
    let survey = async |folder| sandbox.sh(&format!("cd {folder}; {survey}")).await;
    assert_eq!(survey("/tmp/to").await, survey("/tmp/from").await);
    sandbox.get("/archive?path=/tmp/missing").await.problem(404, "not_found_in_sandbox");
}

#[tokio::test]
async fn an_archive_that_is_refused_changes_nothing() {
    use EntryType::{Fifo, GNULongName, Link, Regular, Symlink};
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let prepare = "mkdir -p /tmp/t/in/dir /tmp/t/out; cd /tmp/t; echo old | tee in/f out/f; ln -s ../out in/exit";
    sandbox.sh(prepare).await;
    let survey = "cd /tmp/t; find . | sort; cat in/f out/f";
    let before = sandbox.sh(survey).await;

    let first = (Regular, "f", "new");
    let whole = archive(&[first, (Regular, "g", &"x".repeat(2000))]);
    for (bytes, cause) in [
        (archive(&[first, (Regular, "../out/f", "new")]), "outside"),
        (archive(&[first, (Symlink, "l", "/tmp/t/out"), (Regular, "l/f", "new")]), "outside"),
        (archive(&[first, (Symlink, "l", "/tmp/t/out"), (Regular, "l/a/f", "new")]), "outside"),
        (archive(&[first, (Link, "l", "/tmp/t/out/f")]), "outside"),
        (archive(&[first, (Regular, "exit/f", "new")]), "outside"),
        (archive(&[first, (Regular, "dir", "new")]), "in the way"),
        (archive(&[first, (Fifo, "pipe", "")]), "pipes"),
        (archive(&[first, (GNULongName, "name", &"n".repeat(2 << 20)), first]), "1 MiB"),
        (whole[..1024].to_vec(), "cut short"),
        (whole[..2000].to_vec(), "g: "),
        (b"\x1f\x8b compressed".repeat(99), "uncompressed tar"),
    ] {
        let refused = upload(&sandbox, "path=/tmp/t/in", bytes).await;
        assert!(
            refused.status / 100 == 4 && refused.text().contains(cause),
            "{cause}: {refused:?}"
        );
        assert_eq!(sandbox.sh(survey).await, before, "{cause}");
    }

    let rooted = archive(&[(Regular, "/tmp/t/out/f", "new"), (Link, "same", "tmp/t/out/f")]);
    upload(&sandbox, "path=/tmp/t/in", rooted).await.ok();
    assert_eq!(sandbox.sh("cd /tmp/t; cat out/f in/same").await, "old\nnew");
}

#[tokio::test]
async fn an_archive_sets_no_mode_through_a_link_that_it_redirects() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let prepare = "mkdir -p /tmp/in/real /tmp/out /tmp/src/a; chmod 755 /tmp/out; cd /tmp/in
        ln -s real via; ln -s via a; cd /tmp/src; chmod 500 a; ln -s /tmp/out via";
    sandbox.sh(prepare).await;
    upload(&sandbox, "path=/tmp/in", sandbox.get("/archive?path=/tmp/src").await.bytes).await.ok();
    assert_eq!(sandbox.sh("stat -c %a /tmp/out").await, "755");
}

#[tokio::test]
async fn what_is_created_belongs_to_the_user_who_is_named() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    call(&sandbox, Method::PUT, "/folders?path=/tmp/u/made&user=1234").await.ok();
    let files = archive(&[(EntryType::Regular, "sub/f", "")]);
    upload(&sandbox, "path=/tmp/u/unpacked&user=1234", files).await.ok();
    // A rootless sandbox may have only one id, so this compares with what `chown` gives.
    let expected = sandbox.sh("touch /tmp/own; chown 1234 /tmp/own; stat -c %u /tmp/own").await;
    assert_eq!(sandbox.sh("find /tmp/u -exec stat -c %u {} + | sort -u").await, expected);
}

#[tokio::test]
async fn a_watch_reports_changes_at_any_depth_until_the_folder_goes() {
    let gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    sandbox.sh("mkdir -p /tmp/w/old").await;
    let watch = async |query| {
        let request = sandbox.request(Method::GET, &format!("/changes?path=/tmp/w{query}"));
        let mut events = Events::open(request).await;
        assert_eq!(events.next().await.name, "ready");
        events
    };
    let (mut deep, mut flat) = (watch("&recursive=true").await, watch("").await);
    for (command, expected) in [
        ("echo a > old/f", &[("created", "old/f"), ("written", "old/f")][..]),
        ("chmod 600 old/f", &[("attributes", "old/f")]),
        ("mv old new", &[("moved_away", "old"), ("created", "new"), ("created", "new/f")]),
        ("rm new/f", &[("removed", "new/f")]),
        ("mkdir -p a/b", &[("created", "a"), ("created", "a/b")]),
    ] {
        sandbox.sh(&format!("cd /tmp/w; {command}")).await;
        for (kind, path) in expected {
            assert_eq!(deep.next().await.data, json!({"kind": kind, "path": path}), "{command}");
        }
    }
    assert_eq!(flat.next().await.data, json!({"kind": "moved_away", "path": "old"}));

    sandbox.sh("rm -r /tmp/w").await;
    while flat.next().await.name != "error" {}
    sandbox.get("/changes?path=/tmp/w").await.problem(404, "not_found_in_sandbox");
}
