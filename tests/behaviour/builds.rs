//! Dockerfile builds, and running an image's own command. `tests/docker` checks the instructions in detail.

use sandgate_harness::{Gateway, eventually, image, json, oci::Layer};

use crate::capabilities::builds_or_refusal;

#[tokio::test]
async fn a_built_image_starts_by_its_name_with_its_files_and_settings() {
    let gateway = Gateway::start().await;
    if !builds_or_refusal(&gateway).await {
        return;
    }
    let dockerfile = format!(
        "FROM {base} AS tools
         RUN mkdir /out && echo one >/out/a.txt && echo two >/out/b.txt && touch /out/c.log
         FROM scratch AS collected
         COPY --from=tools /out/*.txt /texts/
         FROM {base}
         ARG GREETING=hello
         ENV WORD=$GREETING
         WORKDIR /app
         COPY --from=collected /texts .
         COPY --chmod=700 serve.sh /usr/local/bin/serve
         RUN echo \"$WORD from $PWD\" && rm /etc/group
         ENTRYPOINT [\"serve\"]
         CMD [\"now\"]",
        base = image()
    );
    let context =
        || Layer::new().file("serve.sh", "#!/bin/sh\necho $WORD $1 >>served; exec sleep 600");
    let built = gateway.build_with("task", &dockerfile, context()).await.success();
    assert_eq!(built.output(), ["hello from /app"]);

    let plain = gateway.sandbox_with(json!({"image": "task"})).await;
    assert_eq!(
        plain.sh("test ! -e /etc/group && echo $WORD $GREETING $PWD *").await,
        "hello /app a.txt b.txt"
    );
    assert_eq!(plain.sh("stat -c %a /usr/local/bin/serve").await, "700");
    let server = gateway.sandbox_with(json!({"image": "task:latest", "entrypoint": true})).await;
    eventually("it serves", async || server.read("served").await.text() == "hello now\n").await;
    assert_eq!(server.get("/processes").await.ok()["processes"][0]["tag"], "main");
    // A fork has no processes, so it runs the command anew.
    let [fork] = server.fork().await;
    eventually("the fork serves", async || fork.read("served").await.text().lines().count() == 2)
        .await;

    let again = gateway.build_with("task", &dockerfile, context()).await.success();
    assert!(again.output().is_empty(), "{again:?}");
    let child = gateway.build("child", "FROM task\nRUN cat a.txt && echo $WORD").await.success();
    assert_eq!(child.output(), ["one", "hello"]);
}
