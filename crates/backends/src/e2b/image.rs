//! Preserves an image's `ENV`, `WORKDIR` and `USER`, which E2B does not pass on to commands.

use std::error::Error;

use sandgate_model::Image;
use serde::Deserialize;

use crate::{
    BackendError,
    error::Result,
    registry::{self, Access, ProcessConfig, Reference, Registries, Repository},
};

#[derive(Deserialize)]
struct ImageConfig {
    config: Option<ProcessConfig>,
}

pub(super) fn parse(image: &Image) -> Result<Reference> {
    if image.is_host() {
        return Err(BackendError::host_is_local());
    }
    registry::parse(image)
}

/// Returns a build command that saves the image's settings in the template, where `launch.sh` reads
/// them. Starting a sandbox then needs no request to the registry.
pub(super) async fn save_settings_command(
    image: &Image,
    registries: &Registries,
) -> Result<String> {
    let script = async {
        let (config, _) = Repository::open(image, Access::Pull, registries).await?.image().await?;
        let process = serde_json::from_slice::<ImageConfig>(&config)?.config.unwrap_or_default();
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
