//! An image's `ENV`, `WORKDIR` and `USER`, which E2B does not pass on to commands.

use std::error::Error;

use oci_client::{Reference, RegistryOperation};
use sandgate_model::Image;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::Result;
use crate::{
    BackendError,
    registry::{self, Process},
};

const MAX_CONFIG_BYTES: u64 = 8 << 20;

pub(super) fn parse(image: &Image) -> Result<Reference> {
    let name = &image.reference;
    if name == "host" {
        return Err(BackendError::permanent("the image `host` exists on the local backend only"));
    }
    name.parse()
        .map_err(|cause| BackendError::permanent(format_args!("`{name}` is not an image: {cause}")))
}

/// A build step that leaves the settings in the template, for `launch.sh`. Starts then need no registry.
pub(super) async fn note_settings(image: &Image, plain_http: &[String]) -> Result<String> {
    let name = parse(image)?;
    let script = async {
        let process = read(&name, image, plain_http).await?;
        let variables =
            process.env.iter().flatten().map(String::as_str).filter(|pair| pair.contains('='));
        let workdir = process.working_dir.as_deref().filter(|dir| !dir.is_empty()).unwrap_or("/");
        let settings = format!(
            "set -- -i -- {}; workdir={}; user={}",
            shlex::try_join(variables)?,
            shlex::try_quote(workdir)?,
            shlex::try_quote(process.user.as_deref().unwrap_or_default())?,
        );
        Ok(format!("printf %s {} >/.sandgate-image", shlex::try_quote(&settings)?))
    };
    script.await.map_err(|cause: Box<dyn Error + Send + Sync>| {
        BackendError::permanent(format_args!(
            "cannot read the image `{}`: {cause}",
            image.reference
        ))
    })
}

async fn read(
    name: &Reference,
    image: &Image,
    plain_http: &[String],
) -> std::result::Result<Process, Box<dyn Error + Send + Sync>> {
    #[derive(Deserialize)]
    struct Configuration {
        config: Option<Process>,
    }

    let (client, auth) =
        registry::sign_in(name, image.credentials.as_ref(), RegistryOperation::Pull, plain_http)
            .await?;
    let (manifest, _) = client.pull_image_manifest(name, &auth).await?;
    // By digest alone: the descriptor's `urls` could send the gateway anywhere.
    let blob = client.pull_blob_stream(name, manifest.config.digest.as_str()).await?;
    let mut json = Vec::new();
    StreamReader::new(blob).take(MAX_CONFIG_BYTES).read_to_end(&mut json).await?;
    Ok(serde_json::from_slice::<Configuration>(&json)?.config.unwrap_or_default())
}
