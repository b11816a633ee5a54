//! Lets pods pull images with a caller's or the operator's registry login.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, LocalObjectReference, PodSpec, Secret};
use kube::{
    Api, Client,
    api::{DeleteParams, ObjectMeta, PostParams},
};
use sandgate_model::{Image, PullPolicy, RegistryLogin, StorageRegistry};
use serde_json::json;

use super::{client, identity::digest, manifest::manifest};
use crate::{
    error::Result,
    registry::{Reference, credentials_for, parse},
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
    /// A node gives a cached image to any pod that names it. So once a repository has been pulled
    /// with an API key's or the operator's login, a ConfigMap marks the repository as private, and
    /// every later pull from it by an API key is checked with the registry.
    pub(super) async fn register(
        &self,
        image: &Image,
        owner: Option<&str>,
        metadata: ObjectMeta,
    ) -> Result<Image> {
        let reference = parse(image)?;
        // `images prepare` has no owner, but must mark the repository too.
        let concerns_keys = owner.is_some() || image.operator_login().is_some();
        let private = concerns_keys && self.is_private(&reference, image).await? && owner.is_some();
        let mut image = image.clone();
        // A storage registry that needs no login needs no right to make Secrets either.
        image
            .credentials
            .take_if(|it| matches!(it, RegistryLogin::Storage(it) if it.login.is_none()));
        if image.credentials.is_some() {
            let mut file = json!({"auths": {}});
            if let Some(login) = credentials_for(&image).await? {
                let auth = STANDARD.encode(format!("{}:{}", login.username, login.password));
                file["auths"][reference.registry()] = json!({"auth": auth});
            }
            let secret = manifest(json!({
                "metadata": metadata,
                "type": "kubernetes.io/dockerconfigjson",
                "stringData": {".dockerconfigjson": file.to_string()},
            }));
            let stored = self.secrets.create(&PostParams::default(), &secret).await;
            client::ignore_reason("AlreadyExists", stored)?;
        }
        Ok(Image { pull: if private { PullPolicy::Always } else { image.pull }, ..image })
    }

    /// Whether the image's repository was marked as private after `register` returned. The pod may
    /// then have got the image from another key's pull, without a check by the registry.
    pub(super) async fn became_private(&self, image: &Image, owner: Option<&str>) -> Result<bool> {
        let unchecked = owner.is_some() && image.pull != PullPolicy::Always;
        Ok(unchecked && self.is_private(&parse(image)?, image).await?)
    }

    async fn is_private(&self, reference: &Reference, image: &Image) -> Result<bool> {
        // No caller can name a stored image, so nodes may give it out unchecked.
        if StorageRegistry::is_reserved(&image.reference) {
            return Ok(false);
        }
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

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use hyper::{Request, Response};
    use kube::client::Body;
    use parking_lot::Mutex;
    use sandgate_model::{CredentialSource, Credentials, OperatorLogin};
    use serde_json::Value;

    use super::*;

    #[tokio::test]
    async fn preparing_with_an_operators_login_marks_the_repository_and_stores_a_pull_secret() {
        let created = Arc::new(Mutex::new(Vec::<Value>::new()));
        let record = created.clone();
        let api_server = tower::service_fn(move |request: Request<Body>| {
            let record = record.clone();
            async move {
                let object = request.into_body().collect_bytes().await.unwrap();
                record.lock().push(serde_json::from_slice(&object).unwrap());
                Ok::<_, Infallible>(Response::new(Body::from(object)))
            }
        });
        let logins = RegistryLogins::new(&Client::new(api_server, "test"));
        let fixed = Credentials { username: "x".into(), password: "y".into() };
        let credentials = Some(RegistryLogin::Operator(Arc::new(OperatorLogin {
            registry: "a.test".into(),
            source: CredentialSource::Fixed(fixed),
            keys: Vec::new(),
            token_hosts: Vec::new(),
        })));
        let image = Image { reference: "a.test/task:1".into(), credentials, ..Image::default() };
        logins.register(&image, None, ObjectMeta::default()).await.unwrap();

        let [mark, secret] = &created.lock().clone()[..] else { panic!("{created:?}") };
        assert_eq!(mark["data"]["repository"], "a.test/task");
        let file = json!({"auths": {"a.test": {"auth": "eDp5"}}});
        assert_eq!(secret["stringData"][".dockerconfigjson"], file.to_string());
    }
}
