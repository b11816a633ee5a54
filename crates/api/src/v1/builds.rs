//! Building an image from a Dockerfile.

use axum::{
    extract::{Request, State},
    response::{Response, sse::Event},
};
use futures::TryStreamExt;
use sandgate_control::{BuildEvent, DockerfileBuild, LineKind, LogLine, StartRequest};
use sandgate_model::{ByteSize, PullPolicy};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use super::{
    events::{self, ServerEvent, event},
    folders::Tar,
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Problem, Result},
    extract::{Query, chunks, header_tags},
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Options {
    /// `NAME` or `NAME:TAG`. It replaces this key's earlier image of that name.
    #[param(example = "task:1")]
    name: String,
    /// A path in the context.
    #[param(default = "Dockerfile")]
    dockerfile: Option<String>,
    /// The values for `ARG`, as a JSON object of strings.
    build_args: Option<String>,
    /// The stage to build, if not the last.
    target: Option<String>,
    /// Runs the steps even if they are cached.
    no_cache: Option<bool>,
    /// For the images that the Dockerfile names.
    #[param(inline)]
    pull: Option<PullPolicy>,
    /// Pins the backend on which the steps run.
    backend: Option<String>,
    /// For each step's sandbox.
    cpus: Option<f64>,
    #[param(value_type = Option<String>)]
    memory: Option<ByteSize>,
}

/// Build an image
///
/// The body is the context, as a tar archive that may be compressed. The reply is server-sent events:
/// `step`, `note` and `output`, each with `{text}`, and at the end either `built` with
/// `{name, id, size_bytes, config}` or `error`. Closing the connection cancels the build.
#[utoipa::path(
    post, path = "/v1/images/build", tag = "Images", operation_id = "build_image", params(Options),
    request_body(content = inline(Tar), content_type = "application/x-tar"),
    responses((status = OK, description = "The log", body = ServerEvent, content_type = "text/event-stream"), Problem),
)]
pub(super) async fn build(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Query(options): Query<Options>,
    request: Request,
) -> Result<Response> {
    let Options { name, dockerfile, build_args, target, no_cache, pull, backend, cpus, memory } =
        options;
    let args = serde_json::from_str(build_args.as_deref().unwrap_or("{}"));
    let build = DockerfileBuild {
        name,
        dockerfile: dockerfile.unwrap_or_else(|| "Dockerfile".into()),
        args: args
            .map_err(|_| ApiError::invalid("build_args", "expected a JSON object of strings"))?,
        target,
        no_cache: no_cache.unwrap_or_default(),
        pull: pull.unwrap_or_default(),
        sandbox: StartRequest {
            backend,
            cpus,
            memory,
            tags: header_tags(request.headers()),
            ..Default::default()
        },
    };
    let log = app.control.dockerfile_builds.build(&caller, build, chunks(request)).await?;
    Ok(events::respond(log.map_ok(to_event)))
}

fn to_event(happened: BuildEvent) -> Event {
    match happened {
        BuildEvent::Line(LogLine { kind, text }) => {
            let name = match kind {
                LineKind::Step => "step",
                LineKind::Note => "note",
                LineKind::Output => "output",
            };
            event(name, json!({"text": text}))
        }
        BuildEvent::Built(built) => {
            let (template, snapshot, config) = *built;
            let name = template.full_name();
            event(
                "built",
                json!({"name": name, "id": template.id, "size_bytes": snapshot.size, "config": config}),
            )
        }
    }
}
