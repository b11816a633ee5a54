//! Preserves an image's `ENV`, `WORKDIR` and `USER`, which E2B does not pass on to commands.

use sandgate_model::Image;

use crate::{
    BackendError,
    error::Result,
    registry::{self, Reference, Registries},
};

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
    let config = registry::describe(image, registries).await?.config;
    let script = || {
        let variables =
            config.env.iter().flatten().map(String::as_str).filter(|pair| pair.contains('='));
        let settings = format!(
            "set -- -i -- {}; workdir={}; user={}",
            shlex::try_join(variables)?,
            shlex::try_quote(config.working_dir().unwrap_or("/"))?,
            shlex::try_quote(config.user().unwrap_or_default())?,
        );
        Ok(format!("printf %s {} >/.sandgate-image", shlex::try_quote(&settings)?))
    };
    script().map_err(|cause: shlex::QuoteError| {
        BackendError::permanent(format_args!(
            "cannot read the image `{}`: {cause}",
            image.reference
        ))
    })
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;
    use crate::ErrorKind;

    #[tokio::test]
    async fn a_rate_limit_is_retryable_and_a_missing_image_is_not() {
        #[expect(deprecated, reason = "kube and sqlx are built on ring")]
        rustls::crypto::ring::default_provider().install_default().ok();
        for (status, kind) in [(429, ErrorKind::Retryable), (404, ErrorKind::Permanent)] {
            let registry = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let reference = format!("{}/task:1", registry.local_addr().unwrap());
            tokio::spawn(async move {
                let (mut stream, _) = registry.accept().await.unwrap();
                stream.read_buf(&mut Vec::with_capacity(4096)).await.unwrap();
                let answer = format!("HTTP/1.1 {status} \r\nRetry-After: 21600\r\n\r\n");
                stream.write_all(answer.as_bytes()).await.unwrap();
            });
            let image = Image { reference, vouched: true, ..Image::default() };
            let registries = Registries { plain_http: Vec::new(), private: Vec::new() };
            let error = save_settings_command(&image, &registries).await.unwrap_err();
            assert_eq!(error.kind, kind, "{error}");
            // The registry has closed its port, so only a remembered answer can be a rate limit.
            let again = save_settings_command(&image, &registries).await.unwrap_err();
            assert_eq!(again.message.contains("asks for a wait of 215"), status == 429, "{again}");
        }
    }
}
