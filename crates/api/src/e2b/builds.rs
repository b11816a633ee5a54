//! Building a template, and following the build.

use axum::{extract::State, http::StatusCode};
use jiff::Timestamp;
use sandgate_control::{BuildStep, Origin, Recipe, StartRequest};
use sandgate_model::{
    Build, Credentials, Image, PullPolicy, RegistryLogin, TemplateId, TemplateName,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    create::template_request,
    envd::DEFAULT_USER,
    errors::{Failure, unsupported},
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::{Json, Path, Query},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct BuildPath {
    #[param(value_type = String, example = "demo")]
    template: TemplateName,
    /// The `buildID` that `POST /v3/templates` returned.
    #[param(value_type = String)]
    build: TemplateId,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::Build, example = json!({"fromImage": "host", "steps": [{"type": "RUN", "args": ["echo hello > note"]}]}))]
pub(super) struct NewBuild {
    /// The base image. Give either this or `fromTemplate`.
    from_image: Option<String>,
    from_template: Option<String>,
    #[schema(inline)]
    from_image_registry: Option<Registry>,
    /// Pulls the image again, and runs the steps even if they are cached.
    force: Option<bool>,
    #[schema(inline)]
    steps: Option<Vec<Step>>,
    #[schema(ignore)]
    start_cmd: Option<String>,
    #[schema(ignore)]
    ready_cmd: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Registry {
    username: Option<String>,
    password: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = e2b::BuildStep)]
struct Step {
    /// `RUN`, `ENV`, `WORKDIR` or `USER`.
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    /// Runs this step and the later ones even if they are cached.
    force: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub(super) struct LogPage {
    /// How many entries to skip.
    logs_offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = e2b::BuildStatus)]
pub(super) struct Status {
    #[serde(rename = "templateID")]
    template_id: String,
    #[serde(rename = "buildID")]
    build_id: TemplateId,
    /// `waiting`, `building`, `ready` or `error`.
    status: &'static str,
    logs: Vec<String>,
    #[schema(inline)]
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    reason: Option<Reason>,
}

#[derive(Serialize, ToSchema)]
struct LogEntry {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    level: &'static str,
    message: String,
}

#[derive(Serialize, ToSchema)]
struct Reason {
    message: String,
}

/// Build a template
///
/// Runs the steps that are not cached, each in a sandbox. If the steps may have changed a file,
/// the result is saved as a snapshot. `COPY` and start commands are not supported.
#[utoipa::path(
    post, path = "/v2/templates/{template}/builds/{build}", tag = "E2B", operation_id = "e2b_build_template",
    params(BuildPath), request_body = NewBuild, responses((status = ACCEPTED, description = "The build has started"), Failure),
)]
pub(super) async fn build(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(BuildPath { template, build }): Path<BuildPath>,
    Json(new): Json<NewBuild>,
) -> Result<StatusCode> {
    if [new.start_cmd, new.ready_cmd].iter().flatten().any(|command| !command.is_empty()) {
        return Err(unsupported(
            "a template's start or ready command; run it in the background after create",
        ));
    }
    let is_forced = |step: &Step| step.force == Some(true);
    let fresh_from =
        (new.force == Some(true)).then_some(0).or(new.steps.iter().flatten().position(is_forced));
    let steps = new.steps.into_iter().flatten().map(Step::parse).collect::<Result<_>>()?;
    let base = match (new.from_image, new.from_template) {
        (Some(reference), None) => {
            let credentials = new.from_image_registry.map(Registry::login).transpose()?;
            let pull =
                if new.force == Some(true) { PullPolicy::Always } else { PullPolicy::Missing };
            StartRequest {
                origin: Origin::Image(Image { reference, pull, credentials, vouched: false }),
                ..StartRequest::default()
            }
        }
        (None, Some(name)) => template_request(&app.control, &caller, &name).await?,
        _ => {
            return Err(ApiError::invalid(
                "fromImage",
                "give either `fromImage` or `fromTemplate`",
            ));
        }
    };
    let recipe = Recipe { base, user: DEFAULT_USER.into(), steps, fresh_from };
    app.control.template_builds.begin(&caller, &template, &build, recipe).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Get a build's status
///
/// Includes the build's log, which names each step and has its output. It is erased after an hour.
#[utoipa::path(
    get, path = "/templates/{template}/builds/{build}/status", tag = "E2B", operation_id = "e2b_build_status",
    params(BuildPath, LogPage), responses((status = OK, description = "The status", body = Status), Failure),
)]
pub(super) async fn status(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(BuildPath { template, build }): Path<BuildPath>,
    Query(page): Query<LogPage>,
) -> Result<Json<Status>> {
    let found = app.control.template_builds.get(&caller, &template, &build).await?;
    let (status, reason) = match found.build {
        Build::Waiting => ("waiting", None),
        Build::Running { .. } => ("building", None),
        Build::Ready(_) => ("ready", None),
        Build::Failed(message) => ("error", Some(Reason { message })),
    };
    let log = found
        .log
        .into_iter()
        .skip(page.logs_offset.unwrap_or(0))
        .take(page.limit.unwrap_or(usize::MAX));
    let (logs, log_entries) = log
        .map(|(timestamp, message)| {
            (message.clone(), LogEntry { timestamp, level: "info", message })
        })
        .unzip();
    Ok(Json(Status { template_id: found.name, build_id: build, status, logs, log_entries, reason }))
}

impl Registry {
    fn login(self) -> Result<RegistryLogin> {
        let login = self
            .username
            .zip(self.password)
            .map(|(username, password)| RegistryLogin::Caller(Credentials { username, password }));
        login
            .ok_or_else(|| unsupported("AWS or GCP registry logins; give a user name and password"))
    }
}

impl Step {
    fn parse(self) -> Result<BuildStep> {
        Ok(match (self.r#type.to_uppercase().as_str(), self.args.as_slice()) {
            ("RUN", [script, user @ ..]) => {
                BuildStep::Run { script: script.clone(), user: user.first().cloned() }
            }
            ("ENV", words) if words.len() % 2 == 0 => BuildStep::Env(
                words.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
            ),
            ("WORKDIR", [path]) => BuildStep::Folder(path.clone()),
            ("USER", [name, ..]) => BuildStep::User(name.clone()),
            (known @ ("RUN" | "ENV" | "WORKDIR" | "USER"), _) => {
                return Err(ApiError::invalid(
                    "steps",
                    format_args!("{known} has the wrong number of arguments"),
                ));
            }
            (other, _) => {
                return Err(unsupported(format_args!(
                    "the build step {other}; put it in the image"
                )));
            }
        })
    }
}
