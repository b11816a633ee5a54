//! Finding the images in an OCI or `docker save` archive.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use oci_client::{
    annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME,
    client::current_platform_resolver,
    manifest::{ImageIndexEntry, OciImageIndex, OciManifest},
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    error::{ImageError, Result},
    record::{Digest, MAX_JSON_BYTES},
};

const CONTAINERD_NAME: &str = "io.containerd.image.name";
const MAX_INDEX_DEPTH: usize = 4;

pub(super) struct Archive {
    members: HashMap<PathBuf, Member>,
}

pub(super) struct ArchivedImage {
    /// Whole names, or tags alone.
    pub names: Vec<String>,
    pub config: Vec<u8>,
    pub layers: Vec<Member>,
}

/// A file in the archive.
#[derive(Clone)]
pub(super) struct Member {
    archive: Arc<File>,
    position: u64,
    left: u64,
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.left.min(buffer.len() as u64) as usize;
        let count = self.archive.read_at(&mut buffer[..most], self.position)?;
        self.position += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerEntry {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Archive {
    pub(super) fn index(mut file: File) -> Result<Self> {
        file.rewind()?;
        let file = Arc::new(file);
        let not_tar = |_| ImageError::invalid("it is not a tar archive, or is cut short");
        let mut members = HashMap::new();
        let mut links = Vec::new();
        for entry in tar::Archive::new(&*file).entries_with_seek().map_err(not_tar)? {
            let entry = entry.map_err(not_tar)?;
            let path = tidy(&entry.path()?);
            match entry.link_name()? {
                // `docker save` writes a layer that it has written before as a link.
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((tidy(&path.join("..").join(target)), path));
                }
                Some(target) => links.push((tidy(&target), path)),
                None => {
                    let (position, left) = (entry.raw_file_position(), entry.size());
                    members.insert(path, Member { archive: file.clone(), position, left });
                }
            }
        }
        for (target, path) in links {
            members.extend(members.get(&target).cloned().map(|member| (path, member)));
        }
        Ok(Self { members })
    }

    pub(super) fn images(&self) -> Result<Vec<ArchivedImage>> {
        let (docker, oci) = (Path::new("manifest.json"), Path::new("index.json"));
        if self.members.contains_key(docker) {
            let entries: Vec<DockerEntry> = self.json(docker)?;
            return entries.into_iter().map(|entry| self.docker_image(entry)).collect();
        }
        if !self.members.contains_key(oci) {
            return Err(ImageError::invalid(
                "it has neither manifest.json nor index.json: it is cut short, or is not from \
                 `docker save` or in the OCI layout",
            ));
        }
        let index: OciImageIndex = self.json(oci)?;
        let for_this_machine = |entry: &&ImageIndexEntry| {
            entry.platform.is_none()
                || current_platform_resolver(std::slice::from_ref(entry)).is_some()
        };
        index.manifests.iter().filter(for_this_machine).map(|entry| self.oci_image(entry)).collect()
    }

    fn docker_image(&self, entry: DockerEntry) -> Result<ArchivedImage> {
        Ok(ArchivedImage {
            names: entry.repo_tags.unwrap_or_default(),
            config: self.bytes(&entry.config)?,
            layers: entry.layers.iter().map(|path| self.member(path)).collect::<Result<_>>()?,
        })
    }

    fn oci_image(&self, entry: &ImageIndexEntry) -> Result<ArchivedImage> {
        let name = [CONTAINERD_NAME, ORG_OPENCONTAINERS_IMAGE_REF_NAME]
            .iter()
            .find_map(|key| entry.annotations.as_ref()?.get(*key).cloned());
        let mut digest = entry.digest.clone();
        for _ in 0..MAX_INDEX_DEPTH {
            match self.json(&blob_path(&digest))? {
                OciManifest::ImageIndex(index) => {
                    digest = current_platform_resolver(&index.manifests)
                        .ok_or(ImageError::OtherPlatform)?;
                }
                OciManifest::Image(manifest) => {
                    return self.docker_image(DockerEntry {
                        config: blob_path(&manifest.config.digest),
                        repo_tags: name.map(|name| vec![name]),
                        layers: manifest
                            .layers
                            .iter()
                            .map(|blob| blob_path(&blob.digest))
                            .collect(),
                    });
                }
            }
        }
        Err(ImageError::Invalid(format!("its indexes nest more than {MAX_INDEX_DEPTH} deep")))
    }

    fn member(&self, path: &Path) -> Result<Member> {
        let found = self.members.get(&tidy(path)).cloned();
        found.ok_or_else(|| {
            ImageError::Invalid(format!("it is cut short, or lacks {}", path.display()))
        })
    }

    fn bytes(&self, path: &Path) -> Result<Vec<u8>> {
        let mut member = self.member(path)?;
        if member.left > MAX_JSON_BYTES {
            return Err(ImageError::Invalid(format!("{} is larger than 8 MiB", path.display())));
        }
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes)?;
        if path.starts_with("blobs/sha256") && !path.ends_with(Digest::of(&bytes).hex()) {
            return Err(ImageError::Corrupt(path.display().to_string()));
        }
        Ok(bytes)
    }

    fn json<T: DeserializeOwned>(&self, path: &Path) -> Result<T> {
        Ok(serde_json::from_slice(&self.bytes(path)?)?)
    }
}

fn blob_path(digest: &str) -> PathBuf {
    Path::new("blobs").join(digest.replace(':', "/"))
}

fn tidy(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut tidy, component| {
        match component {
            Component::Normal(part) => tidy.push(part),
            Component::ParentDir => drop(tidy.pop()),
            _ => {}
        }
        tidy
    })
}
