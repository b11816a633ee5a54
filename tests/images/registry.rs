//! Debian's `docker-registry` on loopback.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Child, Command},
};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_harness::{
    Value, eventually, json,
    oci::{TestImage, write_archive},
};
use tempfile::TempDir;

use crate::{run, skopeo_copy};

pub(crate) const USER: &str = "trainer";
pub(crate) const PASSWORD: &str = "correct horse";

pub(crate) fn login() -> Value {
    json!({"username": USER, "password": PASSWORD})
}

pub(crate) struct Registry {
    address: String,
    process: Child,
    folder: TempDir,
}

impl Registry {
    pub(crate) async fn public() -> Self {
        Self::start(false).await
    }

    pub(crate) async fn private() -> Self {
        Self::start(true).await
    }

    async fn start(private: bool) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        let mut config = json!({
            "version": "0.1",
            "http": {"addr": "127.0.0.1:0"},
            "storage": {"filesystem": {"rootdirectory": path("storage")}, "delete": {"enabled": true}},
        });
        if private {
            run(Command::new("htpasswd").arg("-Bbc").arg(path("users")).args([USER, PASSWORD]));
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path("users")}});
        }
        fs::write(path("config.yml"), config.to_string()).unwrap();
        let log = File::create(path("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path("config.yml")).stdout(log.try_clone().unwrap()).stderr(log);
        let mut registry =
            Self { address: String::new(), process: command.spawn().unwrap(), folder };

        eventually("the registry listens", async || registry.log().contains("listening on")).await;
        let log = registry.log();
        let address = log.split("listening on ").nth(1).and_then(|rest| rest.split('"').next());
        registry.address = address.unwrap().to_owned();
        registry
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn name(&self, repository: &str) -> String {
        format!("{}/{repository}", self.address)
    }

    /// Returns its whole name.
    pub(crate) fn push(&self, repository: &str, image: TestImage) -> String {
        self.push_with(repository, &[image], &[])
    }

    /// `options` are those of `skopeo copy`.
    pub(crate) fn push_with(
        &self,
        repository: &str,
        builds: &[TestImage],
        options: &[&str],
    ) -> String {
        let (name, archive) = (self.name(repository), self.folder.path().join("image.tar"));
        write_archive(&archive, &name, builds);
        run(skopeo_copy()
            .args(["--all", "--dest-tls-verify=false", &format!("--dest-creds={USER}:{PASSWORD}")])
            .args(options)
            .args([format!("oci-archive:{}", archive.display()), format!("docker://{name}")]));
        name
    }

    /// Copies a repository within the registry's storage, which is much faster than a push.
    /// Returns the whole name of `tag` in the copy.
    pub(crate) fn copy(&self, from: &str, to: &str, tag: &str) -> String {
        let repositories = self.folder.path().join("storage/docker/registry/v2/repositories");
        symlink(from, repositories.join(to)).unwrap();
        self.name(&format!("{to}:{tag}"))
    }

    pub(crate) fn manifest(&self, name: &str) -> Value {
        let mut skopeo = Command::new("skopeo");
        skopeo.args([
            "inspect",
            "--raw",
            "--tls-verify=false",
            &format!("--creds={USER}:{PASSWORD}"),
        ]);
        serde_json::from_str(&run(skopeo.arg(format!("docker://{name}")))).unwrap()
    }

    /// Where the registry keeps one layer of an image.
    pub(crate) fn layer_file(&self, name: &str, index: usize) -> PathBuf {
        let manifest = self.manifest(name);
        let hex = manifest["layers"][index]["digest"].as_str().unwrap().replace("sha256:", "");
        let blobs = self.folder.path().join("storage/docker/registry/v2/blobs/sha256");
        blobs.join(&hex[..2]).join(&hex).join("data")
    }

    /// The names of the images that gateways have stored here.
    pub(crate) fn stored_images(&self) -> Vec<String> {
        let children =
            |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(Result::unwrap);
        let repositories =
            children(self.folder.path().join("storage/docker/registry/v2/repositories/store"));
        let images = repositories.flat_map(|repository| {
            let name = self.name(&format!("store/{}", repository.file_name().display()));
            children(repository.path().join("_manifests/tags"))
                .map(move |tag| format!("{name}:{}", tag.file_name().display()))
        });
        images.collect()
    }

    /// Every blob and manifest, uncompressed.
    pub(crate) fn all_content(&self) -> String {
        let mut find = Command::new("find");
        find.arg(self.folder.path().join("storage"))
            .args(["-name", "data", "-exec", "zstd", "-dcf", "{}", "+"]);
        String::from_utf8_lossy(&find.output().unwrap().stdout).into()
    }

    /// How many manifests or blobs the gateway has asked for.
    pub(crate) fn downloads(&self, kind: &str) -> usize {
        let is_download = |line: &&str| {
            ["\"GET /v2/", &format!("/{kind}/"), "sandgate/"].iter().all(|part| line.contains(part))
        };
        self.log().lines().filter(is_download).count()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
