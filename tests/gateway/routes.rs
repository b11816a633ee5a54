//! Every route's example, as the OpenAPI document gives it.

use std::sync::LazyLock;

use reqwest::{
    Method, RequestBuilder,
    multipart::{Form, Part},
};
use sandgate_harness::{Client, Reply, Value, json, oci::Layer};

pub(crate) struct Route {
    pub id: String,
    method: Method,
    path: String,
    description: Value,
    /// Its content type and example.
    body: Option<(String, Value)>,
}

/// What the examples leave for their reader to fill in.
#[derive(Clone, Default)]
pub(crate) struct Ids {
    pub sandbox: String,
    pub token: String,
    pub snapshot: String,
    pub build: String,
    pub watcher: String,
}

pub(crate) fn all() -> &'static [Route] {
    static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(read_document);
    &ROUTES
}

fn read_document() -> Vec<Route> {
    let spec = serde_json::to_value(sandgate_api::spec()).unwrap();
    let body = |(kind, body): (&String, &Value)| {
        let named = body["schema"]["$ref"].as_str().and_then(|name| spec.pointer(&name[1..]));
        let example = body.get("example").unwrap_or(&named.unwrap_or(&body["schema"])["example"]);
        (kind.clone(), example.clone())
    };
    let mut routes = Vec::new();
    for (path, methods) in spec["paths"].as_object().unwrap() {
        for (method, description) in methods.as_object().unwrap() {
            let types = description["requestBody"]["content"].as_object();
            routes.push(Route {
                id: description["operationId"].as_str().unwrap().to_owned(),
                method: method.to_uppercase().parse().unwrap(),
                path: path.clone(),
                body: types.and_then(|types| types.iter().next()).map(body),
                description: description.clone(),
            });
        }
    }
    routes
}

pub(crate) fn named(id: &str) -> &'static Route {
    all().iter().find(|route| route.id == id).unwrap_or_else(|| panic!("no route {id}"))
}

impl Route {
    /// E2B's envd takes a sandbox's token in place of a key.
    pub(crate) fn takes_token(&self) -> bool {
        self.id.starts_with("e2b_") && self.description["security"] == json!([{}])
    }

    pub(crate) fn names_a_sandbox_or_snapshot(&self) -> bool {
        let asked = format!("{} {:?}", self.path, self.body);
        ["{id}", "{snapshot}", "{build}", "\"sandbox_id\""].iter().any(|name| asked.contains(name))
            || self.example_of("sandbox_id").is_some()
    }

    fn parameters(&self) -> impl Iterator<Item = (&Value, &str, String)> {
        let all = self.description["parameters"].as_array().into_iter().flatten();
        all.filter_map(|parameter| {
            let example = parameter.get("example")?;
            let text = example.as_str().map_or_else(|| example.to_string(), String::from);
            Some((&parameter["in"], parameter["name"].as_str()?, text))
        })
    }

    fn example_of(&self, wanted: &str) -> Option<String> {
        self.parameters().find(|(_, name, _)| *name == wanted).map(|(.., example)| example)
    }

    /// Of a stream that need never end, the reply holds only the first piece.
    pub(crate) async fn call(&self, client: &Client, ids: &Ids) -> Reply {
        let mut response = self.request(client, ids).send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let kind = headers.get("content-type").map_or("", |kind| kind.to_str().unwrap());
        let bytes = match kind {
            "text/event-stream" if self.id != "build_image" => Default::default(),
            "application/connect+json" => response.chunk().await.unwrap().unwrap(),
            _ => response.bytes().await.unwrap(),
        };
        Reply { status, headers, bytes: bytes.into() }
    }

    fn request(&self, client: &Client, ids: &Ids) -> RequestBuilder {
        let mut path = (self.path.replace("{id}", &ids.sandbox))
            .replace("{snapshot}", &ids.snapshot)
            .replace("{build}", &ids.build);
        let mut query = Vec::new();
        for (place, name, example) in self.parameters() {
            match (place.as_str().unwrap(), name) {
                ("path", _) => path = path.replace(&format!("{{{name}}}"), &example),
                ("query", "sandbox_id") => query.push((name, ids.sandbox.clone())),
                ("query", _) => query.push((name, example)),
                _ => {}
            }
        }
        let mut request = client.request(self.method.clone(), &path).query(&query);
        if self.takes_token() {
            request =
                request.header("E2b-Sandbox-Id", &ids.sandbox).header("X-Access-Token", &ids.token);
        }
        let Some((kind, mut example)) = self.body.clone() else { return request };
        // A commit must reach no registry but a server of the test's own.
        let registry = client.url.trim_start_matches("http://");
        for (field, value) in [
            ("sandbox_id", json!(ids.sandbox)),
            ("sandbox_ids", json!([ids.sandbox])),
            ("watcherId", json!(ids.watcher)),
            ("image_tag", json!(format!("{registry}/demo:1"))),
        ] {
            example.get_mut(field).into_iter().for_each(|slot| *slot = value.clone());
        }
        match (kind.as_str(), example) {
            ("multipart/form-data", Value::Object(fields)) => {
                let form = fields.into_iter().fold(Form::new(), |form, (name, value)| {
                    form.text(name, value.as_str().unwrap().to_owned())
                });
                request.multipart(form.part("file", Part::text("hello").file_name("hello")))
            }
            ("application/x-tar", _) => {
                request.body(Layer::new().file("Dockerfile", "FROM host").into_tar())
            }
            (_, Value::String(text)) => request.header("Content-Type", kind).body(text),
            (_, example) => request.json(&example),
        }
    }
}

impl Ids {
    /// Runs an example that must work, and keeps the ids that it gives.
    pub(crate) async fn learn_from(&mut self, client: &Client, route: &Route) {
        let reply = route.call(client, self).await;
        assert!(succeeded(&reply), "{}: {reply:?}", route.id);
        let own = if route.id == "take_snapshot" { &mut self.snapshot } else { &mut self.sandbox };
        let reply = reply.json();
        if let ("start" | "take_snapshot", Some(id)) = (route.id.as_str(), reply["id"].as_str()) {
            id.clone_into(own);
        }
        for (slot, field) in [
            (&mut self.sandbox, "sandboxID"),
            (&mut self.token, "envdAccessToken"),
            (&mut self.build, "buildID"),
            (&mut self.watcher, "watcherId"),
        ] {
            reply[field].as_str().into_iter().for_each(|id| id.clone_into(slot));
        }
    }
}

/// ROCK's envelopes and Connect's streams fail with the status 200.
pub(crate) fn succeeded(reply: &Reply) -> bool {
    (200..300).contains(&reply.status)
        && reply.json()["status"] != "Failed"
        && !(reply.bytes.starts_with(&[2]) && reply.text().contains("\"error\""))
}
