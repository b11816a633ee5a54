//! The examples in the OpenAPI document run as they stand.

use reqwest::Method;

use super::{Enveloped, ROCK};
use crate::harness::{Gateway, Reply, image};

#[tokio::test]
async fn the_examples_run_from_start_to_delete() {
    let config = format!("[images]\nhost = '{}'", image());
    let gateway = Gateway::builder().config(&config).start().await;
    let spec = gateway.get("/openapi.json").await.ok();
    let try_out = async |path: &str| {
        let (method, route) = spec["paths"][path].as_object().unwrap().iter().next().unwrap();
        let method = Method::from_bytes(method.to_uppercase().as_bytes()).unwrap();
        let mut request = gateway.request(method, path);
        for parameter in route["parameters"].as_array().into_iter().flatten() {
            request = request.query(
                parameter["example"]
                    .as_str()
                    .map(|example| (&parameter["name"], example))
                    .as_slice(),
            );
        }
        let body = &route["requestBody"]["content"]["application/json"];
        let schema = body["schema"]["$ref"].as_str().and_then(|name| spec.pointer(&name[1..]));
        let example = body.get("example").or(schema.map(|schema| &schema["example"]));
        Reply::to(example.iter().fold(request, |request, example| request.json(example))).await
    };

    let routes = "start_async get_status is_alive get_sandbox_statistics sandboxes sandboxes/batch execute \
                  create_session run_in_session close_session write_file read_file get_token stop delete start";
    for route in routes.split_whitespace() {
        try_out(&format!("{ROCK}/{route}")).await.result();
    }
    for route in ["register", "get", "list", "delete"] {
        try_out(&format!("/env/{route}")).await.ok();
    }
}
