//! A base URL that ends in `/` makes SDKs ask for `//apis/...`, and people type `/v1/sandboxes/`.

use axum::{Router, extract::Request, http::Uri};
use tower::ServiceExt;

use crate::error;

/// Retries an unmatched path with its extra slashes trimmed. A path that matches, such as the port
/// proxy's, is not changed.
pub(crate) fn retry_trimmed<S: Clone + Send + Sync + 'static>(
    router: Router<S>,
    state: S,
) -> Router<S> {
    let second_try = router.clone().fallback(error::no_such_route).with_state(state);
    router.fallback(async move |mut request: Request| {
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        if let Ok(tidy) =
            Uri::try_from(format!("/{}{query}", request.uri().path().trim_matches('/')))
        {
            *request.uri_mut() = tidy;
        }
        second_try.oneshot(request).await
    })
}
