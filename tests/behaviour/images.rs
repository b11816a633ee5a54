//! What an image brings into a sandbox, and what it need not bring.

use sandgate_harness::{
    Gateway, Sandbox, json,
    oci::{Layer, TestImage},
};
use tar::EntryType;

async fn start(gateway: &Gateway, image: TestImage) -> Sandbox {
    gateway.sandbox_with(json!({"image": image.load(gateway)})).await
}

#[tokio::test]
async fn nothing_is_installed_into_an_image_without_python_or_a_working_package_database() {
    let gateway = Gateway::start().await;
    let image = TestImage::of([Layer::system().file("lib/apk/db/installed", "broken")]);
    let sandbox = start(&gateway, image).await;
    assert_eq!(sandbox.sh("echo ok").await, "ok");
    assert_eq!(sandbox.sh("cat /lib/apk/db/installed").await, "broken");
    assert_eq!(sandbox.sh("echo $(ls /bin)").await, "cat chmod head id ls mv rm sh sleep stat wc");
}

#[tokio::test]
async fn a_session_works_without_bash() {
    let gateway = Gateway::start().await;
    let sandbox = start(&gateway, TestImage::of([Layer::system()])).await;
    sandbox.run_in("main", "cd /etc").await.success();
    assert_eq!(sandbox.run_in("main", "pwd").await.success(), "/etc");
}

#[tokio::test]
async fn an_image_with_no_shell_gets_an_error_that_says_so() {
    let gateway = Gateway::start().await;
    let image = TestImage::of([Layer::new().programs(&["cat"])]).load(&gateway);
    // A backend that needs the shell to start fails then; on another, the first session does.
    let mut reply = gateway.post("/v1/sandboxes", json!({"image": image})).await;
    if reply.status < 300 {
        let sandbox = gateway.attach(&reply.json()["id"]);
        reply = sandbox.post("/exec", json!({"command": "pwd", "session": "main"})).await;
    }
    assert!(reply.status >= 400 && reply.text().contains("shell"), "{reply:?}");
}

#[tokio::test]
async fn the_entrypoint_does_not_run() {
    let gateway = Gateway::start().await;
    for entrypoint in ["/bin/bash", "/bin/false"] {
        let image = TestImage::of([Layer::system().programs(&["bash", "false"])]);
        let sandbox = start(&gateway, image.with(json!({"Entrypoint": [entrypoint]}))).await;
        assert_eq!(sandbox.sh("echo ok").await, "ok");
    }
}

#[tokio::test]
async fn a_session_has_the_path_of_both_the_image_and_its_bashrc() {
    let gateway = Gateway::start().await;
    let bashrc = "case $- in *i*) ;; *) return ;; esac\nPATH=/opt/b:$PATH\n";
    let image = TestImage::of([Layer::system().programs(&["bash"]).file("root/.bashrc", bashrc)]);
    let sandbox = start(&gateway, image.with(json!({"Env": ["PATH=/opt/a:/bin"]}))).await;
    assert_eq!(sandbox.run_in("main", "echo $PATH").await.success(), "/opt/b:/opt/a:/bin");
}

#[tokio::test]
async fn env_and_workdir_apply_under_a_commands_own_variables() {
    let gateway = Gateway::start().await;
    let config = json!({"Env": ["PATH=/opt/a:/bin", "A=1"], "WorkingDir": "/w"});
    let sandbox = start(&gateway, TestImage::of([Layer::system()]).with(config)).await;
    let output = sandbox.exec(json!({"command": "echo $A $B $PWD $PATH", "env": {"B": "2"}})).await;
    assert_eq!(output.success(), "1 2 /w /opt/a:/bin");
}

#[tokio::test]
async fn commands_and_written_files_belong_to_the_images_user() {
    let gateway = Gateway::start().await;
    let config = json!({"Env": ["PATH=/bin"], "User": "app"});
    let sandbox = start(&gateway, TestImage::of([Layer::system()]).with(config)).await;
    sandbox.write("/tmp/mine", "x").await.ok();
    let seen = sandbox.sh("echo $(id -u):$(id -g) $HOME $(stat -c %U /tmp/mine)").await;
    // An ordinary user without subordinate ids has one id to give to every account.
    let one_id = sandbox.status().await["limitations"].to_string().contains("subordinate");
    assert_eq!(seen, if one_id { "0:0 /home/app root" } else { "1234:2345 /home/app app" });
}

#[tokio::test]
async fn upper_layers_replace_delete_and_hide() {
    let gateway = Gateway::start().await;
    let lower = ["changed", "deleted", "emptied/old", "kept"]
        .iter()
        .fold(Layer::system(), |layer, name| layer.file(&format!("d/{name}"), "old"));
    let upper = Layer::new()
        .file("d/changed", "new")
        .file("d/.wh.deleted", "")
        .file("d/emptied/.wh..wh..opq", "")
        .file("d/emptied/fresh", "")
        .link(EntryType::Symlink, "d/pointer", "/d/kept");
    let sandbox = start(&gateway, TestImage::of([lower, upper])).await;
    let listing = sandbox.sh("cd /d; echo $(ls -A) / $(ls -A emptied) / $(cat changed pointer)");
    assert_eq!(listing.await, "changed emptied kept pointer / fresh / newold");
}

#[tokio::test]
async fn one_sandboxs_changes_reach_no_other_of_the_same_image() {
    let gateway = Gateway::start().await;
    let image = TestImage::of([Layer::system().file("shared", "original")]).load(&gateway);
    let first = gateway.sandbox_with(json!({"image": image})).await;
    first.sh("echo changed >/shared; rm /bin/cat").await;
    let second = gateway.sandbox_with(json!({"image": image})).await;
    assert_eq!(second.sh("cat /shared").await, "original");
}
