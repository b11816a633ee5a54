//! Text files, whole.

use axum::{body::Body, extract::State, http::StatusCode};
use sandgate_control::{Error, Upload};
use sandgate_link::calls::{ReadFile, WriteFile};
use sandgate_model::{ByteSize, SandboxId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    codec::{BadBytes, Codec},
    envelope::{Envelope, Failed},
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::Json,
    limits::RequestPermit,
    reply::{Text, block_in_place_if_large},
};

/// The reply is JSON, so the whole file is held in memory.
const MAX_READ: ByteSize = ByteSize::mib(64);

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Write, example = json!({"sandbox_id": "demo", "path": "/tmp/hello.txt", "content": "hello\n"}))]
pub(super) struct Write {
    sandbox_id: SandboxId,
    path: String,
    content: String,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = rock::Read, example = json!({"sandbox_id": "demo", "path": "/etc/passwd"}))]
pub(super) struct Read {
    sandbox_id: SandboxId,
    path: String,
    /// Python's name for it, such as `latin-1` or `gbk`. UTF-8 by default.
    #[schema(value_type = Option<String>)]
    encoding: Option<Codec>,
    errors: Option<BadBytes>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Written)]
pub(super) struct Written {
    /// Always true. A failure gives a Failed envelope instead.
    success: bool,
    message: &'static str,
}

pub(super) const WRITTEN: Written = Written { success: true, message: "" };

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Content)]
pub(super) struct Content {
    #[schema(value_type = String)]
    content: Text,
}

/// Write a text file
///
/// Creates missing parent folders. The file is replaced atomically, and keeps its mode and owner.
#[utoipa::path(
    post, path = "/write_file", request_body = Write,
    responses((status = OK, description = "The result of the write", body = Envelope<Written>)),
)]
pub(super) async fn write_file(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Json(Write { sandbox_id, path, content }): Json<Write>,
) -> Result<Envelope<Written>> {
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    sandbox.write_file(WriteFile { path, user: None }, Upload::Whole(content.into())).await?;
    Ok(Envelope::of(WRITTEN))
}

/// Read a text file
///
/// Reads up to 64 MiB, with line endings unchanged. Unlike on other routes, a Failed envelope comes
/// with an HTTP error status, because the SDKs check only the status here.
#[utoipa::path(
    post, path = "/read_file", request_body = Read,
    responses(
        (status = OK, description = "Its text", body = Envelope<Content>),
        (status = NOT_FOUND, description = "No such file or sandbox", body = Failed),
        (status = UNPROCESSABLE_ENTITY, description = "Not a file, too large, or not text in this encoding", body = Failed),
    ),
)]
pub(super) async fn read_file(
    State(app): State<App>,
    Authorized(caller): Authorized,
    permit: RequestPermit,
    Json(Read { sandbox_id, path, encoding, errors }): Json<Read>,
) -> Result<Envelope<Content>> {
    let unreadable = |code, cause: String| {
        ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, code, format!("{path}: {cause}"))
    };
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    let (file, payload) = sandbox.read_file(ReadFile { path: path.clone(), range: None }).await?;
    if file.length > MAX_READ.0 {
        let cause =
            format!("above {MAX_READ}; GET /v1/sandboxes/{sandbox_id}/files streams any size");
        return Err(unreadable("too_large", cause));
    }
    permit.reserve_exact(file.length).await?;
    let bytes = axum::body::to_bytes(Body::from_stream(payload), file.length as usize).await;
    let bytes =
        bytes.map_err(|cause| Error::Unreachable(format!("the read broke off: {cause}")))?;
    let (codec, errors) = (encoding.unwrap_or_default(), errors.unwrap_or_default());
    let content = block_in_place_if_large(bytes.len(), || codec.decode(&bytes, errors));
    let content = content.map_err(|cause| unreadable("not_text", cause.to_string()))?;
    Ok(Envelope::of(Content { content: Text::new(content) }))
}
