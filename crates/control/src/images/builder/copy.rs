//! Moves the files of a Dockerfile's `COPY` or `ADD` into a step's sandbox.

use std::{ffi::OsStr, sync::Arc};

use futures::StreamExt;
use sandgate_backends::BackendError;
use sandgate_dockerfile::{Context, Glob, Selection};
use sandgate_link::{Payload, RefusalKind, blocking, calls::Sources};
use sandgate_model::ByteSize;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader},
};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Error, Result, sandbox::Handle};

const BUFFER_BYTES: usize = 1 << 18;
const MAX_MATCHES: usize = 100_000;

pub(super) fn from_context(selection: &Selection, context: &Arc<Context>) -> (Sources, Payload) {
    let sources = Sources { count: selection.count(), has_folder: selection.has_folder() };
    let (selection, context) = (selection.clone(), context.clone());
    (sources, blocking::payload(move |tar| selection.write(&context, tar)))
}

/// The files go through a temporary file. Builds that each held one sandbox while they waited for a
/// second could fill a cap and wait for ever.
pub(super) async fn from_sandbox(
    handle: &Handle,
    patterns: &[String],
    limit: ByteSize,
) -> Result<(Sources, Payload)> {
    let mut paths = Vec::new();
    for pattern in patterns {
        paths.extend(expand(handle, pattern).await?);
    }
    let (sources, archive) = handle.pack_sources(paths).await?;
    let spool = async {
        let mut file = File::from_std(tempfile::tempfile()?);
        let mut archive =
            BufReader::with_capacity(BUFFER_BYTES, StreamReader::new(archive).take(limit.0));
        let size = tokio::io::copy_buf(&mut archive, &mut file).await?;
        file.flush().await?;
        file.rewind().await.map(|_| (file, size))
    };
    let (file, size) = spool
        .await
        .map_err(|error| BackendError::retryable(format_args!("cannot copy: {error}")))?;
    if size == limit.0 {
        return Err(Error::BuildFailed(format!("copies more than {limit} (`builds.max_context`)")));
    }
    Ok((sources, ReaderStream::with_capacity(file, BUFFER_BYTES).boxed()))
}

/// A pattern with wildcards may match nothing.
async fn expand(handle: &Handle, pattern: &str) -> Result<Vec<String>> {
    let (mut paths, mut has_wildcard) = (vec![String::new()], false);
    for part in pattern.split('/').skip(1) {
        let glob = Glob::of(part).map_err(Error::Invalid)?;
        has_wildcard |= glob.is_some();
        if !has_wildcard {
            paths[0].extend(["/", part]);
            continue;
        }
        let matches = |path: &String| {
            let name = path.rsplit('/').next().unwrap_or_default();
            glob.as_ref().map_or(name == part, |glob| glob.matches(OsStr::new(name)))
        };
        for folder in std::mem::take(&mut paths) {
            match handle.list_folder(folder + "/", 1).await {
                Err(Error::Refused(it))
                    if matches!(it.kind, RefusalKind::NotFound | RefusalKind::Invalid) => {}
                listed => paths.extend(listed?.into_iter().map(|entry| entry.path).filter(matches)),
            }
            if paths.len() >= MAX_MATCHES {
                return Err(Error::BuildFailed(format!("matches {MAX_MATCHES} names or more")));
            }
        }
    }
    Ok(paths)
}
