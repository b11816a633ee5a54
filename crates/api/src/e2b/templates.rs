//! Templates. A template's id is its name.

use axum::{extract::State, http::StatusCode};
use sandgate_model::{ByteSize, TemplateId, TemplateName};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{create::template_request, errors::Failure};
use crate::{
    App,
    auth::Authorized,
    error::Result,
    extract::{Json, Path},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct TemplatePath {
    /// `NAME` or `NAME:TAG`.
    #[param(value_type = String, example = "demo")]
    template: TemplateName,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::NewTemplate, example = json!({"name": "demo", "cpuCount": 1, "memoryMB": 1024}))]
pub(super) struct NewTemplate {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    #[schema(value_type = String)]
    name: TemplateName,
    tags: Option<Vec<String>>,
    cpu_count: Option<f64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::AddedTemplate)]
pub(super) struct AddedTemplate {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: TemplateId,
    public: bool,
    names: [String; 1],
    aliases: [String; 1],
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = e2b::TemplateAlias)]
pub(super) struct Alias {
    #[serde(rename = "templateID")]
    template_id: String,
    public: bool,
}

/// Add a template
///
/// Registers a build, which `POST /v2/templates/{template}/builds/{build}` then starts. Until that
/// build is ready, the name refers to the previous build.
#[utoipa::path(
    post, path = "/v3/templates", tag = "E2B", operation_id = "e2b_add_template", request_body = NewTemplate,
    responses((status = ACCEPTED, description = "The build is registered", body = AddedTemplate), Failure),
)]
pub(super) async fn add(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(new): Json<NewTemplate>,
) -> Result<(StatusCode, Json<AddedTemplate>)> {
    let (tags, memory) =
        (new.tags.unwrap_or_default(), new.memory_mb.map(|count| ByteSize::mib(count.into())));
    let added = app.control.templates.add(&caller, new.name, tags, new.cpu_count, memory).await?;
    let (names, aliases) = ([added.name.clone()], [added.name.clone()]);
    let added = AddedTemplate {
        template_id: added.name,
        build_id: added.id,
        public: false,
        names,
        aliases,
        tags: added.tags,
    };
    Ok((StatusCode::ACCEPTED, Json(added)))
}

/// Check that a template exists
///
/// Succeeds for a template with a finished build, and for any other name that a sandbox can be
/// created from.
#[utoipa::path(
    get, path = "/templates/aliases/{template}", tag = "E2B", operation_id = "e2b_template_exists",
    params(("template" = String, Path, description = "`NAME` or `NAME:TAG`", example = "host")),
    responses((status = OK, description = "The template exists", body = Alias), Failure),
)]
pub(super) async fn exists(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(name): Path<String>,
) -> Result<Json<Alias>> {
    let request = template_request(&app.control, &caller, &name).await?;
    Ok(Json(Alias { template_id: request.image_name.unwrap_or(name), public: false }))
}

/// Delete a template or snapshot
///
/// Without a tag, deletes all the template's builds. Sandboxes that were started from it are not affected.
#[utoipa::path(
    delete, path = "/templates/{template}", tag = "E2B", operation_id = "e2b_delete_template", params(TemplatePath),
    responses((status = NO_CONTENT, description = "Removed"), Failure),
)]
pub(super) async fn delete(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(TemplatePath { template }): Path<TemplatePath>,
) -> Result<StatusCode> {
    app.control.templates.delete(&caller, &template).await?;
    Ok(StatusCode::NO_CONTENT)
}
