//! Lets pods pull images with a caller's registry login.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, LocalObjectReference, PodSpec, Secret};
use kube::{
    Api, Client,
    api::{DeleteParams, ObjectMeta, PostParams},
};
use sandgate_model::{Image, PullPolicy};
use serde_json::json;

use super::{client, identity::digest, manifest::manifest};
use crate::{
    error::Result,
    registry::{Reference, parse},
};

#[derive(Clone)]
pub(super) struct RegistryLogins {
    secrets: Api<Secret>,
    private_repositories: Api<ConfigMap>,
}

impl RegistryLogins {
    pub(super) fn new(client: &Client) -> Self {
        Self {
            secrets: Api::default_namespaced(client.clone()),
            private_repositories: Api::default_namespaced(client.clone()),
        }
    }

    /// Stores the image's login, if any, in a Secret with `metadata`. Returns the image with the
    /// pull policy that the pod must use.
    ///
    /// A node gives a cached image to any pod that names it. So once an API key has supplied a
    /// login for a repository, a ConfigMap marks the repository as private, and every later pull
    /// from it is checked with the registry.
    pub(super) async fn register(
        &self,
        image: &Image,
        owner: Option<&str>,
        metadata: ObjectMeta,
    ) -> Result<Image> {
        let reference = parse(image)?;
        let private = owner.is_some() && self.is_private(&reference, image).await?;
        if let Some(login) = &image.credentials {
            let auth = STANDARD.encode(format!("{}:{}", login.username, login.password));
            let file = json!({"auths": {reference.registry(): {"auth": auth}}});
            let secret = manifest(json!({
                "metadata": metadata,
                "type": "kubernetes.io/dockerconfigjson",
                "stringData": {".dockerconfigjson": file.to_string()},
            }));
            let stored = self.secrets.create(&PostParams::default(), &secret).await;
            client::ignore_reason("AlreadyExists", stored)?;
        }
        Ok(Image { pull: if private { PullPolicy::Always } else { image.pull }, ..image.clone() })
    }

    /// Whether the image's repository was marked as private after `register` returned. The pod may
    /// then have got the image from another key's pull, without a check by the registry.
    pub(super) async fn became_private(&self, image: &Image, owner: Option<&str>) -> Result<bool> {
        let unchecked = owner.is_some() && image.pull != PullPolicy::Always;
        Ok(unchecked && self.is_private(&parse(image)?, image).await?)
    }

    async fn is_private(&self, reference: &Reference, image: &Image) -> Result<bool> {
        let repository = format!("{}/{}", reference.registry(), reference.repository());
        let name = format!("sg-private-{}", digest(&repository.to_lowercase()));
        if image.credentials.is_none() {
            return Ok(client::if_found(self.private_repositories.get(&name).await)?.is_some());
        }
        let mark =
            manifest(json!({"metadata": {"name": name}, "data": {"repository": repository}}));
        let marked = self.private_repositories.create(&PostParams::default(), &mark).await;
        client::ignore_reason("AlreadyExists", marked).map(|()| true)
    }

    /// Deletes a stored login. "Forbidden" is ignored, because a gateway whose callers supply no
    /// logins needs no permission for Secrets.
    pub(super) async fn delete_secret(&self, name: &str) -> Result<()> {
        match self.secrets.delete(name, &DeleteParams::default()).await {
            Err(error) if client::has_reason(&error, "Forbidden") => Ok(()),
            outcome => client::ignore_reason("NotFound", outcome),
        }
    }
}

pub(super) fn use_secret(spec: &mut PodSpec, name: String) {
    spec.image_pull_secrets.get_or_insert_default().insert(0, LocalObjectReference { name });
}

pub(super) fn policy_name(policy: PullPolicy) -> &'static str {
    match policy {
        PullPolicy::Missing => "IfNotPresent",
        PullPolicy::Always => "Always",
        PullPolicy::Never => "Never",
    }
}
