//! EnvHub, ROCK's catalogue of named environments. It has no envelope, and fails with HTTP statuses.

use axum::{extract::State, http::HeaderMap};
use sandgate_store::{CatalogueEntry, Environment};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    catalogue::Catalogue,
    envelope::{PlainReply, time},
};
use crate::{
    App,
    auth::Authorized,
    error::{Problem, Result},
    extract::Json,
};

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Register, example = json!({"env_name": "demo", "image": "python:3.11", "tags": ["python"]}))]
pub(super) struct Register {
    env_name: String,
    image: String,
    owner: Option<String>,
    description: Option<String>,
    tags: Option<Vec<String>>,
    #[schema(value_type = Option<Object>)]
    extra_spec: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::EnvName, example = json!({"env_name": "demo"}))]
pub(super) struct EnvName {
    env_name: String,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::EnvFilter, example = json!({"tags": ["python"]}))]
pub(super) struct EnvFilter {
    owner: Option<String>,
    /// Matches environments that have at least one of these tags.
    tags: Option<Vec<String>>,
}

/// An environment's record. The Python SDK throws on any additional field.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = rock::Env)]
pub(super) struct Env {
    env_name: String,
    image: String,
    owner: String,
    description: String,
    tags: Vec<String>,
    /// The TypeScript SDKs reject a null here.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    extra_spec: Option<Map<String, Value>>,
    create_at: String,
    update_at: String,
}

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = rock::Envs)]
pub(super) struct Envs {
    envs: Vec<Env>,
}

/// Register an environment
///
/// Replaces the caller's environment of the same name. An admin's environments are visible to every
/// key, and other environments only to the key that registered them.
#[utoipa::path(
    post, path = "/register", request_body = Register,
    responses((status = OK, description = "Its record", body = Env), Problem),
)]
pub(super) async fn register_env(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(register): Json<Register>,
) -> Result<PlainReply<Env>> {
    let environment = Environment {
        name: register.env_name,
        image: register.image,
        author: register.owner.unwrap_or_default(),
        description: register.description.unwrap_or_default(),
        tags: register.tags.unwrap_or_default(),
        extra: register.extra_spec,
    };
    let entry = Catalogue(&app.store).register(&caller, environment).await?;
    Ok(PlainReply::of(entry.into(), &headers))
}

/// Get an environment
///
/// Looks the environment up by name.
#[utoipa::path(
    post, path = "/get", request_body = EnvName,
    responses((status = OK, description = "Its record", body = Env), Problem),
)]
pub(super) async fn get_env(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(EnvName { env_name }): Json<EnvName>,
) -> Result<PlainReply<Env>> {
    Ok(PlainReply::of(Catalogue(&app.store).get(&caller, &env_name).await?.into(), &headers))
}

/// List environments
///
/// Lists the matching environments, sorted by name.
#[utoipa::path(
    post, path = "/list", request_body = EnvFilter,
    responses((status = OK, description = "Their records", body = Envs), Problem),
)]
pub(super) async fn list_envs(
    State(app): State<App>,
    Authorized(caller): Authorized,
    headers: HeaderMap,
    Json(EnvFilter { owner, tags }): Json<EnvFilter>,
) -> Result<PlainReply<Envs>> {
    let owner = owner.as_deref().filter(|owner| !owner.is_empty());
    let entries = Catalogue(&app.store).list(&caller, owner, &tags.unwrap_or_default()).await?;
    Ok(PlainReply::of(Envs { envs: entries.into_iter().map(Env::from).collect() }, &headers))
}

/// Delete an environment
///
/// Deletes only the record. The image and any sandboxes are not affected.
#[utoipa::path(
    post, path = "/delete", request_body = EnvName,
    responses((status = OK, description = "`true`", body = bool, content_type = "application/json"), Problem),
)]
pub(super) async fn delete_env(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(EnvName { env_name }): Json<EnvName>,
) -> Result<Json<bool>> {
    Catalogue(&app.store).delete(&caller, &env_name).await?;
    Ok(Json(true))
}

impl From<CatalogueEntry> for Env {
    fn from(CatalogueEntry { environment, created_at, updated_at }: CatalogueEntry) -> Self {
        Self {
            env_name: environment.name,
            image: environment.image,
            owner: environment.author,
            description: environment.description,
            tags: environment.tags,
            extra_spec: environment.extra,
            create_at: time(created_at),
            update_at: time(updated_at),
        }
    }
}
