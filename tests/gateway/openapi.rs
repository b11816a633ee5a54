//! The API's description is complete and current.

use std::{env, fs};

#[test]
fn the_checked_in_spec_is_current() {
    let file = &sandgate_harness::repository_file("openapi/openapi.json");
    let generated = sandgate_api::spec().to_pretty_json().unwrap() + "\n";
    if env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(file, &generated).unwrap();
    }
    let checked_in = fs::read_to_string(file).unwrap();
    assert!(checked_in.lines().eq(generated.lines()), "run this test again with UPDATE_OPENAPI=1");
}

#[test]
fn every_route_is_described_and_has_its_examples() {
    let spec = serde_json::to_value(sandgate_api::spec()).unwrap();
    let mut ids = std::collections::BTreeSet::new();
    let mut faults = Vec::new();
    for (path, methods) in spec["paths"].as_object().unwrap() {
        for (method, route) in methods.as_object().unwrap() {
            let mut demand = |what, holds: bool| {
                faults.extend((!holds).then(|| format!("{method} {path} needs {what}")))
            };
            demand(
                "a summary and a description",
                route["summary"].is_string() && route["description"].is_string(),
            );
            demand("an id of its own", ids.insert(route["operationId"].to_string()));
            for body in route["requestBody"]["content"]
                .as_object()
                .into_iter()
                .flat_map(|types| types.values())
                .filter(|body| body["schema"]["format"] != "binary")
            {
                let named = body["schema"]["$ref"]
                    .as_str()
                    .and_then(|reference| spec.pointer(&reference[1..]));
                let example =
                    [body, named.unwrap_or(&body["schema"])].map(|holder| &holder["example"]);
                demand("an example of its body", example.iter().any(|example| !example.is_null()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
