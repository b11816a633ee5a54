//! Pushing a sandbox's files to a registry, as an image.

use std::{
    fs::{self, File},
    io::{self, Cursor, ErrorKind, Seek},
    path::{Path, PathBuf},
};

use flate2::{Compression, write::GzEncoder};
use oci_client::{
    Reference, RegistryOperation,
    manifest::{
        IMAGE_CONFIG_MEDIA_TYPE, IMAGE_LAYER_GZIP_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, OciDescriptor,
        OciImageManifest,
    },
};
use sandgate_jail::Task;
use sandgate_model::Image;
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;

use super::{
    Images, PIN,
    cache::SCRATCH,
    error::{ImageError, Result},
    layer::Room,
    record::{Digest, Digesting, Record},
    registry::Repository,
};
use crate::{
    BackendError,
    local::{jail, storage::if_present},
};

/// What the runtime puts into every sandbox. The first holds the caller's variables.
const RUNTIME_FILES: [&str; 4] = [".sandgate", "etc/hosts", "etc/hostname", "etc/resolv.conf"];

struct Packed {
    uncompressed: Digest,
    size: u64,
    blob: OciDescriptor,
    content: File,
}

impl Images {
    /// Pushes the image that `pins` keeps, with what else is in `layers`, the topmost first.
    pub(in crate::local) async fn commit(
        &self,
        pins: &Path,
        layers: &[PathBuf],
        target: &Image,
    ) -> std::result::Result<(), BackendError> {
        self.push(pins, layers, target).await.map_err(|error| {
            error.report(|cause| format!("cannot push the image `{}`: {cause}", target.reference))
        })
    }

    async fn push(&self, pins: &Path, layers: &[PathBuf], target: &Image) -> Result<()> {
        let base = if_present(fs::read(pins.join(PIN)))?.ok_or_else(|| {
            ImageError::invalid("the sandbox runs on `host`, whose files stay on this machine")
        })?;
        let name: Reference = target.reference.trim().parse()?;
        let (credentials, config) = (target.credentials.as_ref(), &self.puller.config);
        let repository =
            Repository::sign_in(&name, credentials, RegistryOperation::Push, config).await?;

        let inherited = self.stack(&Record::parse(&base)?);
        let mut room = Room { limit: config.max_size, used: 0 };
        let (mut blobs, mut diff_ids) = (Vec::new(), Vec::new());
        for folder in layers.iter().rev() {
            let left_out = if inherited.contains(folder) { &[][..] } else { &RUNTIME_FILES };
            let packed = self.pack(folder, left_out, room).await?;
            repository.push_blob(&packed.blob, tokio::fs::File::from(packed.content)).await?;
            room.used += packed.size;
            diff_ids.push(packed.uncompressed.to_string());
            blobs.push(packed.blob);
        }

        let mut config: Map<String, Value> = serde_json::from_slice(&base)?;
        config.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": diff_ids }));
        config.insert("created".into(), json!(jiff::Timestamp::now()));
        // It would have to list the same layers.
        config.remove("history");
        let content = serde_json::to_vec(&config)?;
        let config = describe(IMAGE_CONFIG_MEDIA_TYPE, Digest::of(&content), content.len() as u64);
        repository.push_blob(&config, Cursor::new(content)).await?;

        let media_type = Some(OCI_IMAGE_MEDIA_TYPE.into());
        let manifest = OciImageManifest { media_type, config, layers: blobs, ..Default::default() };
        repository.push_manifest(manifest).await?;
        Ok(self.puller.cache.forget_pulled(&name)?)
    }

    async fn pack(&self, folder: &Path, left_out: &[&str], room: Room) -> Result<Packed> {
        let cache = &self.puller.cache;
        let content = tempfile::tempfile_in(cache.folder.join(SCRATCH))?;
        let task = Task::PackLayer { left_out: left_out.iter().map(PathBuf::from).collect() };
        let mut helper = cache.start_helper(folder, task)?;
        let pipe = helper.stdout.take().ok_or(io::Error::from(ErrorKind::BrokenPipe))?;
        let tar = File::from(pipe.into_owned_fd()?);
        let packed = spawn_blocking(move || compress(tar, content, room)).await??;
        jail::printed(helper.wait_with_output().await?)?;
        Ok(packed)
    }
}

fn compress(tar: File, content: File, room: Room) -> Result<Packed> {
    let mut writer = Digesting::new(GzEncoder::new(Digesting::new(content), Compression::new(3)));
    let size = room.copy(tar, &mut writer)?;
    let (encoder, uncompressed) = writer.finish();
    let (mut content, compressed) = encoder.finish()?.finish();
    let blob = describe(IMAGE_LAYER_GZIP_MEDIA_TYPE, compressed, content.stream_position()?);
    content.rewind()?;
    Ok(Packed { uncompressed, size, blob, content })
}

fn describe(media_type: &str, digest: Digest, size: u64) -> OciDescriptor {
    OciDescriptor {
        media_type: media_type.into(),
        digest: digest.to_string(),
        size: size as i64,
        ..Default::default()
    }
}
