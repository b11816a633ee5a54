//! Builds images from this machine's programs, so that tests need no download.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::{Gateway, Value, backend, json};

/// What a pod needs to receive the agent, and what most tests call.
const BASIC_PROGRAMS: [&str; 11] =
    ["sh", "cat", "chmod", "head", "id", "ls", "mv", "rm", "sleep", "stat", "wc"];

pub struct Layer(Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self::new()
    }
}

impl Layer {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    /// A small system with `sh` and no `bash`.
    pub fn system() -> Self {
        Self::new()
            .programs(&BASIC_PROGRAMS)
            .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n")
            .file("etc/group", "root:x:0:\napp:x:2345:\n")
            .folder("root")
            .entry(EntryType::Directory, "tmp", "", |header| header.set_mode(0o1777))
    }

    /// Copies these programs to `/bin`, with their libraries.
    pub fn programs(mut self, names: &[&str]) -> Self {
        let mut libraries = BTreeSet::new();
        for name in names {
            let program = find_program(name);
            self = self.executable(&format!("bin/{name}"), fs::read(&program).unwrap());
            let needs = Command::new("ldd").arg(program).output().unwrap().stdout;
            let words = String::from_utf8(needs).unwrap();
            let paths = words.split_whitespace().filter(|word| word.starts_with('/'));
            libraries.extend(paths.map(str::to_owned));
        }
        libraries
            .iter()
            .fold(self, |layer, path| layer.executable(&path[1..], fs::read(path).unwrap()))
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content, |header| header.set_mode(0o644))
    }

    pub fn executable(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content, |_| {})
    }

    pub fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, "", |_| {})
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, "", |header| header.set_link_name_literal(target).unwrap())
    }

    /// Sets an extended attribute on the next entry.
    pub fn xattr(mut self, name: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(format!("SCHILY.xattr.{name}").as_str(), value)]).unwrap();
        self
    }

    /// Adds a tar entry. `path` is not validated, so tests can write malformed ones.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: impl AsRef<[u8]>,
        adjust: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.as_ref().len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        adjust(&mut header);
        header.set_cksum();
        self.0.append(&header, content.as_ref()).unwrap();
        self
    }

    pub fn into_tar(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn find_program(name: &str) -> PathBuf {
    let candidates = ["/usr/bin", "/bin", "/usr/sbin"].map(|folder| Path::new(folder).join(name));
    candidates.into_iter().find(|path| path.exists()).unwrap_or_else(|| panic!("no {name}"))
}

#[derive(Clone)]
pub struct TestImage {
    pub layers: Vec<Vec<u8>>,
    pub config: Value,
    pub architecture: &'static str,
}

impl TestImage {
    /// Takes the layers from lowest to highest.
    pub fn of(layers: impl IntoIterator<Item = Layer>) -> Self {
        let architecture = if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" };
        let layers = layers.into_iter().map(Layer::into_tar).collect();
        Self { layers, config: json!({"Env": ["PATH=/bin"]}), architecture }
    }

    /// Sets the image's configuration, such as `{"User": "app"}`.
    pub fn with(self, config: Value) -> Self {
        Self { config, ..self }
    }

    /// Puts the image where the gateway's backend finds it, and returns its name.
    pub fn load(self, gateway: &Gateway) -> String {
        if backend() == "e2b" {
            return self.publish(gateway);
        }
        let name = format!("localhost/test-{:08x}:1", rand::random::<u32>());
        let archive = gateway.folder().join("image.tar");
        write_archive(&archive, &name, &[self]);
        let mut import = match backend().as_str() {
            "local" => gateway.cli(&["images"]),
            _ => Command::new(crate::repository_file("tools/test-cluster")),
        };
        let imported = import.arg("import").arg(archive).output().unwrap();
        assert!(imported.status.success(), "{imported:?}");
        name
    }

    /// Serves the image from a registry on loopback, with the programs that E2B's build would add, and returns its name.
    pub fn publish(mut self, gateway: &Gateway) -> String {
        self.layers.push(Layer::new().programs(&["bash", "env", "mkdir"]).into_tar());
        let (repository, archive) =
            (format!("test-{:08x}", rand::random::<u32>()), gateway.folder().join("image.tar"));
        write_archive(&archive, &repository, &[self]);
        crate::registry::publish(&archive, &repository)
    }
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Writes an archive in the OCI layout. Several builds go under one multi-platform index.
pub fn write_archive(path: &Path, name: &str, builds: &[TestImage]) {
    let mut blobs = BTreeMap::new();
    let mut add = |kind: &str, bytes: Vec<u8>| {
        let (digest, size) = (digest(&bytes), bytes.len());
        blobs.insert(format!("blobs/{}", digest.replace(':', "/")), bytes);
        let media_type = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": media_type, "digest": digest, "size": size})
    };
    let document = |kind: &str, mut fields: Value| {
        fields["schemaVersion"] = 2.into();
        fields["mediaType"] = format!("application/vnd.oci.image.{kind}").into();
        fields.to_string().into_bytes()
    };

    let mut manifests = Vec::new();
    for TestImage { layers, config, architecture } in builds {
        let diff_ids: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config = json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs});
        let config = add("config.v1+json", config.to_string().into_bytes());
        let layers: Vec<_> = layers.iter().map(|tar| add("layer.v1.tar", tar.clone())).collect();
        let manifest = document("manifest.v1+json", json!({"config": config, "layers": layers}));
        let mut entry = add("manifest.v1+json", manifest);
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        manifests.push(entry);
    }
    let mut top = match &manifests[..] {
        [only] => only.clone(),
        _ => add("index.v1+json", document("index.v1+json", json!({"manifests": manifests}))),
    };
    top["annotations"] = json!({"io.containerd.image.name": name});

    let layout = Layer::new()
        .file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)
        .file("index.json", document("index.v1+json", json!({"manifests": [top]})));
    let archive = blobs.iter().fold(layout, |archive, (path, bytes)| archive.file(path, bytes));
    fs::write(path, archive.into_tar()).unwrap();
}
