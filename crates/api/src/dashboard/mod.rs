//! The dashboard: a static page that calls `/v1`.
//!
//! The key stays in the tab's session storage and travels in a header. A cookie would also reach
//! whatever sandboxes serve through the port proxy.

use axum::{http::header, routing::get};
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const POLICY: &str =
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const SCRIPT: &str = "text/javascript";

const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/dashboard/style.css", "text/css", include_str!("style.css")),
    ("/dashboard/api.js", SCRIPT, include_str!("api.js")),
    ("/dashboard/charts.js", SCRIPT, include_str!("charts.js")),
    ("/dashboard/elements.js", SCRIPT, include_str!("elements.js")),
    ("/dashboard/main.js", SCRIPT, include_str!("main.js")),
    ("/dashboard/overview.js", SCRIPT, include_str!("overview.js")),
    ("/dashboard/sandbox.js", SCRIPT, include_str!("sandbox.js")),
];

pub(crate) fn routes() -> OpenApiRouter<App> {
    FILES.into_iter().fold(OpenApiRouter::new(), |router, (path, content_type, content)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
