//! An image's `ENV`, `WORKDIR` and `USER`, which E2B does not pass on to commands.

use std::error::Error;

use sandgate_model::Image;
use serde::Deserialize;

use crate::{
    BackendError,
    error::Result,
    registry::{self, Access, Process, Reference, Registries, Repository},
};

#[derive(Deserialize)]
struct Configuration {
    config: Option<Process>,
}

pub(super) fn parse(image: &Image) -> Result<Reference> {
    if image.is_host() {
        return Err(BackendError::host_is_local());
    }
    registry::parse(image)
}

/// A build step that leaves the settings in the template, for `launch.sh`. Starts then need no registry.
pub(super) async fn note_settings(image: &Image, known: &Registries) -> Result<String> {
    let script = async {
        let (config, _) = Repository::open(image, Access::Pull, known).await?.image().await?;
        let process = serde_json::from_slice::<Configuration>(&config)?.config.unwrap_or_default();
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
