//! `write_file`, `read_file` and `upload`.

use reqwest::{
    Method,
    multipart::{Form, Part},
};
use sandgate_harness::{Gateway, Reply, json};

use super::{Enveloped, ROCK, Rock, assert_has};

impl Rock {
    fn destination(&self, form: Form, path: &'static str) -> Form {
        form.text("target_path", path).text("sandbox_id", self.0.id.clone())
    }

    async fn upload(&self, form: Form) -> Reply {
        let request = self.0.client.request(Method::POST, &format!("{ROCK}/upload"));
        Reply::to(request.multipart(form)).await
    }
}

fn file(bytes: Vec<u8>) -> Part {
    Part::bytes(bytes).file_name("data.bin")
}

#[tokio::test]
async fn text_comes_back_as_it_was_written_at_any_size() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let content = "\u{feff}é\r\n\t\0\r".repeat(400_000);

    sandbox.call("write_file", json!({"path": "/tmp/a/text", "content": content})).await.result();
    let read = json!({"path": "/tmp/a/text", "encoding": null, "errors": null});
    assert!(sandbox.call("read_file", read).await.result()["content"] == content);

    let long_command = format!("echo {} | wc -c", "x".repeat(300 << 10));
    assert_eq!(sandbox.sh(&long_command).await, "307201");
}

#[tokio::test]
async fn a_failed_read_has_an_http_status_and_a_failed_write_an_envelope() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    sandbox.sh(r"printf '\377' > /tmp/binary; truncate -s 1G /tmp/huge").await;
    for (fields, status, cause, named) in [
        (json!({"path": "/tmp/missing"}), 404, "not_found_in_sandbox", "/tmp/missing"),
        (json!({"path": "/tmp"}), 422, "invalid_request", "/tmp"),
        (json!({"path": "/tmp/binary"}), 422, "not_text", "/tmp/binary"),
        (json!({"path": "/tmp/huge"}), 422, "too_large", "/v1/sandboxes"),
        (json!({"path": "/tmp/binary", "encoding": "klingon"}), 422, "invalid_request", "encoding"),
    ] {
        let reply = sandbox.call("read_file", fields).await;
        assert_has(reply.failure(cause), named);
        assert_eq!(reply.status, status);
    }

    let onto_folder = sandbox.call("write_file", json!({"path": "/tmp", "content": "x"})).await;
    assert_has(onto_folder.failure("invalid_request"), "/tmp");
    assert_eq!(onto_folder.status, 200);
    let below_file = sandbox.destination(Form::new(), "/tmp/binary/x").part("file", file(vec![1]));
    assert_has(sandbox.upload(below_file).await.failure("invalid_request"), "/tmp/binary");
}

#[tokio::test]
async fn an_upload_arrives_whole_or_not_at_all() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let mut bytes = vec![0; 1 << 20];
    rand::fill(&mut bytes[..]);
    let (small, large) = (bytes.clone(), bytes.repeat(64));

    let in_order =
        sandbox.destination(Form::new(), "/data/large").part("file", file(large.clone()));
    assert_eq!(sandbox.upload(in_order).await.result()["file_name"], "data.bin");
    let file_first =
        sandbox.destination(Form::new().part("file", file(small.clone())), "/data/small");
    sandbox.upload(file_first).await.result();

    let fields =
        [("sandbox_id", sandbox.0.id.as_str()), ("target_path", "/data/small"), ("file", "half")];
    let part = |(name, value)| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let cut_short = gateway
        .request(Method::POST, &format!("{ROCK}/upload"))
        .header("content-type", "multipart/form-data; boundary=b")
        .body(fields.map(part).concat());
    Reply::to(cut_short).await.failure("upload_broken");
    let no_file = sandbox.upload(sandbox.destination(Form::new(), "/data/small")).await;
    assert_has(no_file.failure("invalid_request"), "file");

    assert!(sandbox.0.read("/data/large").await.bytes == large);
    assert!(sandbox.0.read("/data/small").await.bytes == small);
}
