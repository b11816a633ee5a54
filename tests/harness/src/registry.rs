//! A read-only registry on loopback, for the images of a backend that cannot import images.

use std::{
    collections::HashMap,
    io::Read,
    net::SocketAddr,
    path::Path,
    sync::{LazyLock, Mutex},
};

use axum::{
    Router,
    http::{StatusCode, Uri, header},
    response::IntoResponse,
};

use crate::{Value, json, oci, serve_in_background};

/// Blobs by digest, and manifests by repository too.
static CONTENT: LazyLock<Mutex<HashMap<String, Vec<u8>>>> = LazyLock::new(Mutex::default);
static ADDRESS: LazyLock<SocketAddr> =
    LazyLock::new(|| serve_in_background(Router::new().fallback(answer)));

/// An image with settings and no files. The stand-in for E2B builds it from `host`, so that tests get
/// a full system, at the size that they ask for.
pub static SYSTEM_IMAGE: LazyLock<String> = LazyLock::new(|| {
    let archive = tempfile::NamedTempFile::new().unwrap();
    let settings = json!({"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"]});
    oci::write_archive(
        archive.path(),
        "system",
        &[oci::TestImage::of([oci::Layer::new()]).with(settings)],
    );
    publish(archive.path(), "system")
});

/// Serves the image of an OCI archive, and returns its name.
pub fn publish(archive: &Path, repository: &str) -> String {
    let mut content = CONTENT.lock().unwrap();
    for entry in tar::Archive::new(std::fs::File::open(archive).unwrap()).entries().unwrap() {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        content.insert(
            entry.path().unwrap().to_str().unwrap().replace("blobs/sha256/", "sha256:"),
            bytes,
        );
    }
    let index: Value = serde_json::from_slice(&content["index.json"]).unwrap();
    let manifest = content[index["manifests"][0]["digest"].as_str().unwrap()].clone();
    content.insert(repository.to_owned(), manifest);
    format!("{}/{repository}:1", *ADDRESS)
}

async fn answer(uri: Uri) -> Result<impl IntoResponse, StatusCode> {
    let key = match Vec::from_iter(uri.path().split('/'))[..] {
        ["", "v2", repository, "manifests", "1"] => repository,
        ["", "v2", _, _, digest] => digest,
        _ => return Err(StatusCode::NOT_FOUND),
    };
    let bytes = CONTENT.lock().unwrap().get(key).cloned().ok_or(StatusCode::NOT_FOUND)?;
    Ok(([(header::CONTENT_TYPE, "application/vnd.oci.image.manifest.v1+json")], bytes))
}
