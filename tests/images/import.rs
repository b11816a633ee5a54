//! `sandgate images import`, beside a gateway that runs.

use std::{fs, process::Command};

use sandgate_harness::{Gateway, json, oci::write_archive};

use crate::{cached, failure, import, name_in, named, run, skopeo_copy};

#[tokio::test]
async fn archives_are_read_however_they_were_saved() {
    let gateway = Gateway::start().await;
    let convert = |content: &str, destination: &str| {
        write_archive(&gateway.folder().join("source.tar"), "unused:1", &[named(content)]);
        run(skopeo_copy()
            .args(["oci-archive:source.tar", destination])
            .current_dir(gateway.folder()));
    };
    convert("docker", "docker-archive:docker.tar:localhost/saved:1");
    convert("zipped", "docker-archive:zipped.tar:localhost/zipped:1");
    run(Command::new("gzip").arg(gateway.folder().join("zipped.tar")));
    convert("tagged", "oci-archive:Tagged.tar:v2");
    convert("nameless", "docker-archive:nameless.tar");

    for (file, name, content) in [
        ("docker.tar", "localhost/saved:1", "docker"),
        ("zipped.tar.gz", "localhost/zipped:1", "zipped"),
        ("Tagged.tar", "docker.io/library/tagged:v2", "tagged"),
        ("nameless.tar", "docker.io/library/nameless:latest", "nameless"),
    ] {
        assert_eq!(import(&gateway, &gateway.folder().join(file)).unwrap(), name);
        let short = name.trim_start_matches("docker.io/library/");
        assert_eq!(name_in(&gateway, json!({"image": short, "pull": "never"})).await, content);
    }
}

#[tokio::test]
async fn an_import_is_replaced_by_the_next_and_can_be_removed() {
    let gateway = Gateway::start().await;
    let archive = gateway.folder().join("task.tar");
    let start = json!({"image": "localhost/task:1", "pull": "never"});
    for content in ["first", "second", "second"] {
        write_archive(&archive, "localhost/task:1", &[named(content)]);
        import(&gateway, &archive).unwrap();
        assert_eq!(name_in(&gateway, start.clone()).await, content);
    }
    run(&mut gateway.cli(&["images", "remove", "localhost/task:1"]));
    assert!(failure(&gateway, start).await.contains("not in the cache"));
}

#[tokio::test]
async fn a_bad_archive_is_refused_with_the_cause_and_leaves_no_image() {
    let gateway = Gateway::start().await;
    let archive = gateway.folder().join("task.tar");
    write_archive(&archive, "localhost/task:1", &[named("original text")]);
    let whole = fs::read(&archive).unwrap();
    let mut altered = whole.clone();
    altered[whole.windows(13).position(|bytes| bytes == b"original text").unwrap()] = b'O';

    for (bytes, expected) in [
        ("not an archive\n".repeat(99).as_bytes(), "not a tar archive"),
        (&[], "neither manifest.json nor index.json"),
        (&whole[..whole.len() / 2], "cut short"),
        (&altered, "does not match"),
    ] {
        fs::write(&archive, bytes).unwrap();
        let complaint = import(&gateway, &archive).unwrap_err();
        assert!(complaint.contains(expected) && complaint.contains("task.tar"), "{complaint}");
    }
    assert_eq!(cached(&gateway, "imported"), 0);
}
