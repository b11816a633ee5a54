//! Files of any size, streamed out of a multipart form.

use axum::extract::{Request, State};
use sandgate_control::Upload;
use sandgate_link::calls::WriteFile;
use sandgate_model::{ByteSize, SandboxId};
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    envelope::Envelope,
    files::{WRITTEN, Written},
};
use crate::{
    App,
    auth::Authorized,
    error::{ApiError, Result},
    extract::{chunks, header_text},
    form::{self, malformed},
    limits::RequestPermit,
};

/// The most that is buffered of a form before the file's destination is known.
const MAX_BUFFERED: ByteSize = ByteSize::mib(16);

#[derive(ToSchema)]
#[schema(as = rock::Form, example = json!({"sandbox_id": "demo", "target_path": "/tmp/uploaded"}))]
struct Form {
    #[schema(example = "demo")]
    sandbox_id: SandboxId,
    #[schema(example = "/tmp/uploaded")]
    target_path: String,
    #[schema(value_type = String, format = Binary)]
    file: Upload,
    #[schema(ignore)]
    file_name: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::Uploaded)]
pub(super) struct Uploaded {
    #[serde(flatten)]
    written: Written,
    file_name: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = rock::NoToken)]
pub(super) struct NoToken(Option<String>);

/// Upload a file
///
/// Creates missing parent folders, and replaces the file atomically. If `file` is the form's last
/// part, as in every SDK, it can have any size. Otherwise the limit is 16 MiB.
#[utoipa::path(
    post, path = "/upload", request_body(content = Form, content_type = "multipart/form-data"),
    responses((status = OK, description = "The result of the write", body = Envelope<Uploaded>)),
)]
pub(super) async fn upload(
    State(app): State<App>,
    Authorized(caller): Authorized,
    request: Request,
) -> Result<Envelope<Uploaded>> {
    let Form { sandbox_id, target_path, file, file_name } = Form::read(request).await?;
    let sandbox = app.control.sandboxes.handle(&caller, &sandbox_id).await?;
    sandbox.write_file(WriteFile { path: target_path, user: None }, file).await?;
    Ok(Envelope::of(Uploaded { written: WRITTEN, file_name }))
}

/// Get a token for object storage
///
/// Always returns null, which makes the SDKs send large files through `upload` too.
#[utoipa::path(
    get, path = "/get_token",
    responses((status = OK, description = "Success, with a null result", body = Envelope<NoToken>)),
)]
pub(super) async fn get_token(_: Authorized) -> Envelope<NoToken> {
    Envelope::of(NoToken(None))
}

impl Form {
    /// Parses the form. If the other fields come first, the file is streamed instead of buffered.
    async fn read(request: Request) -> Result<Self> {
        let content_type = header_text(request.headers(), "content-type").unwrap_or_default();
        let (permit, excess) = (
            RequestPermit::of(request.extensions()),
            "`file` must follow `sandbox_id` and `target_path`",
        );
        let mut parts = form::Form::new(&content_type, chunks(request), MAX_BUFFERED, excess)?;

        let (mut sandbox_id, mut target_path, mut file) = (None, None, None);
        while let Some(part) = parts.next().await? {
            match part.name() {
                Some("sandbox_id") => sandbox_id = Some(part.text().await.map_err(malformed)?),
                Some("target_path") => target_path = Some(part.text().await.map_err(malformed)?),
                Some("file") => {
                    let name = part.file_name().unwrap_or_default().to_owned();
                    if sandbox_id.is_some() && target_path.is_some() {
                        file = Some((name, parts.stream(part)));
                        break;
                    }
                    permit.reserve_body(MAX_BUFFERED.0).await?;
                    file = Some((name, Upload::Whole(part.bytes().await.map_err(malformed)?)));
                }
                _ => {}
            }
        }
        let missing = |field| ApiError::invalid(field, "missing from the form");
        let sandbox_id = sandbox_id.ok_or_else(|| missing("sandbox_id"))?.parse();
        let (file_name, file) = file.ok_or_else(|| missing("file"))?;
        Ok(Self {
            sandbox_id: sandbox_id.map_err(|cause| ApiError::invalid("sandbox_id", cause))?,
            target_path: target_path.ok_or_else(|| missing("target_path"))?,
            file,
            file_name,
        })
    }
}
