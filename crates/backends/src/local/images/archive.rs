//! Finds the images in an OCI or `docker save` archive.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek},
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, de::DeserializeOwned};

use super::error::{ImageError, Result};
use crate::registry::{Descriptor, Digest, MAX_DOCUMENT_BYTES, Manifest, Platform, RegistryError};

/// The annotations that name an image, with the more complete name first.
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
const MAX_INDEX_DEPTH: usize = 4;

pub(super) struct Archive {
    members: HashMap<PathBuf, Member>,
}

pub(super) struct ArchivedImage {
    /// Each entry is either a full image name or only a tag.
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
            let path = normalize(&entry.path()?);
            match entry.link_name()? {
                // `docker save` writes a repeated layer as a link to its first copy.
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((normalize(&path.join("..").join(target)), path));
                }
                Some(target) => links.push((normalize(&target), path)),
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
        let index: Manifest = self.json(oci)?;
        let for_this_machine =
            |entry: &&Descriptor| entry.platform.as_ref().is_none_or(Platform::is_this_machine);
        index.manifests.iter().filter(for_this_machine).map(|entry| self.oci_image(entry)).collect()
    }

    fn docker_image(&self, entry: DockerEntry) -> Result<ArchivedImage> {
        Ok(ArchivedImage {
            names: entry.repo_tags.unwrap_or_default(),
            config: self.bytes(&entry.config)?,
            layers: entry.layers.iter().map(|path| self.member(path)).collect::<Result<_>>()?,
        })
    }

    fn oci_image(&self, entry: &Descriptor) -> Result<ArchivedImage> {
        let name = NAMES.iter().find_map(|key| entry.annotations.as_ref()?.get(*key).cloned());
        let mut path = blob_path(entry);
        for _ in 0..MAX_INDEX_DEPTH {
            let manifest: Manifest = self.json(&path)?;
            if !manifest.is_index() {
                return self.docker_image(DockerEntry {
                    config: blob_path(&manifest.config.ok_or(RegistryError::UnsupportedFormat)?),
                    repo_tags: name.map(|name| vec![name]),
                    layers: manifest.layers.iter().map(blob_path).collect(),
                });
            }
            path = blob_path(
                manifest.build_for_this_machine().ok_or(RegistryError::UnsupportedPlatform)?,
            );
        }
        Err(ImageError::Invalid(format!("its indexes nest more than {MAX_INDEX_DEPTH} deep")))
    }

    fn member(&self, path: &Path) -> Result<Member> {
        let found = self.members.get(&normalize(path)).cloned();
        found.ok_or_else(|| {
            ImageError::Invalid(format!("it is cut short, or lacks {}", path.display()))
        })
    }

    fn bytes(&self, path: &Path) -> Result<Vec<u8>> {
        let mut member = self.member(path)?;
        if member.left > MAX_DOCUMENT_BYTES as u64 {
            return Err(ImageError::Invalid(format!("{} is larger than 8 MiB", path.display())));
        }
        let mut bytes = Vec::new();
        member.read_to_end(&mut bytes)?;
        if path.starts_with("blobs/sha256") && !path.ends_with(Digest::of(&bytes).hex()) {
            return Err(RegistryError::Corrupt(path.display().to_string()).into());
        }
        Ok(bytes)
    }

    fn json<T: DeserializeOwned>(&self, path: &Path) -> Result<T> {
        Ok(serde_json::from_slice(&self.bytes(path)?)?)
    }
}

fn blob_path(blob: &Descriptor) -> PathBuf {
    Path::new("blobs").join(blob.digest.replace(':', "/"))
}

fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, component| {
        match component {
            Component::Normal(part) => normal.push(part),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
        normal
    })
}
