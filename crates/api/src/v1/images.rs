//! Seeing and freeing what is stored.

use axum::{extract::State, http::StatusCode};
use jiff::Timestamp;
use sandgate_control::{CacheUse, Entry, EntryKind};
use sandgate_model::Seconds;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    App,
    auth::Authorized,
    error::{Problem, Result},
    extract::{Json, Nothing, Path, Query},
};

const DEFAULT_UNUSED_FOR: Seconds = Seconds::new(24 * 3600);

#[derive(Serialize, ToSchema)]
pub(super) struct Images {
    images: Vec<Image>,
    #[schema(inline)]
    build_cache: BuildCache,
}

#[derive(Serialize, ToSchema)]
#[schema(as = StoredImage)]
struct Image {
    /// `built`, `template`, `snapshot`, `pulled` or `imported`.
    #[schema(value_type = String)]
    kind: EntryKind,
    /// Null for a pulled image that only its id selects.
    name: Option<String>,
    id: String,
    /// The key's name. Null for what all keys share.
    owner: Option<String>,
    /// Where it was made or pulled.
    backend: Option<String>,
    /// With the layers that it shares with others. Null if the backend does not say.
    size_bytes: Option<u64>,
    /// When it was last started, or else made.
    #[schema(value_type = String, format = DateTime)]
    last_used_at: Timestamp,
    in_use: bool,
}

#[derive(Serialize, ToSchema)]
struct BuildCache {
    steps: usize,
    size_bytes: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct ImagePath {
    /// A name or an id from the list. Write a slash as `%2F`.
    #[param(example = "task:1")]
    image: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"unused_for_s": 86400}))]
pub(super) struct Prune {
    /// A day by default.
    unused_for_s: Option<Seconds>,
    /// Also removes built images, templates and snapshots, which cannot be fetched again.
    all: Option<bool>,
}

/// List images
///
/// Lists what this key can start without a pull: its built images, templates and snapshots, and the images
/// on this gateway's machine. An admin sees every key's. The most recently used come first.
#[utoipa::path(
    get, path = "/v1/images", tag = "Images", operation_id = "list_images",
    responses((status = OK, description = "What is stored", body = Images), Problem),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
) -> Result<Json<Images>> {
    Ok(Json(app.control.catalogue.list(&caller).await?.into()))
}

/// Remove an image
///
/// Removes anything that the list shows. Running sandboxes are not affected. A pulled image that is in use
/// is refused, and one that all keys share needs an admin.
#[utoipa::path(
    delete, path = "/v1/images/{image}", tag = "Images", operation_id = "remove_image", params(ImagePath),
    responses((status = NO_CONTENT, description = "Removed"), Problem),
)]
pub(super) async fn remove(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(ImagePath { image }): Path<ImagePath>,
) -> Result<StatusCode> {
    app.control.catalogue.remove(&caller, &image).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Prune images
///
/// Removes the cached build steps and pulled images that have not been used for a time. Nothing that is in
/// use goes, and no imported image.
#[utoipa::path(
    post, path = "/v1/images/prune", tag = "Images", operation_id = "prune_images", request_body = Prune,
    responses((status = OK, description = "What was removed", body = Images), Problem),
)]
pub(super) async fn prune(
    State(app): State<App>,
    Authorized(caller): Authorized,
    _: Query<Nothing>,
    Json(Prune { unused_for_s, all }): Json<Prune>,
) -> Result<Json<Images>> {
    let unused_for = unused_for_s.unwrap_or(DEFAULT_UNUSED_FOR).0;
    Ok(Json(
        app.control.catalogue.prune(&caller, unused_for, all.unwrap_or_default()).await?.into(),
    ))
}

impl From<(Vec<Entry>, CacheUse)> for Images {
    fn from((entries, CacheUse { steps, bytes }): (Vec<Entry>, CacheUse)) -> Self {
        let image =
            |Entry { kind, name, id, owner, backend, size, last_used, is_in_use, .. }| Image {
                kind,
                name,
                id,
                owner,
                backend,
                size_bytes: size,
                last_used_at: last_used,
                in_use: is_in_use,
            };
        Self {
            images: entries.into_iter().map(image).collect(),
            build_cache: BuildCache { steps, size_bytes: bytes },
        }
    }
}
