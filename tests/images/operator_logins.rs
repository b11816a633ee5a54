//! The registry logins in the operator's configuration.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Redirect},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sandgate_harness::{Gateway, eventually, json, serve_in_background};
use tempfile::TempDir;

use crate::{
    failure, name_in, named,
    registry::{PASSWORD, Registry, USER, login},
    run,
};

const LOCAL: &str = "[backends.local]\nkind = 'local'\nimages.private_registries = ['127.0.0.1:*']";

/// `rest` continues the login's table.
async fn gateway_with_login(registry: &str, rest: &str, pools: &str) -> Gateway {
    let table = format!(
        "[registries.'{registry}']\nusername = '{USER}'\npassword_env = 'REGISTRY_PASSWORD'\n{rest}"
    );
    let builder = Gateway::builder().backends(LOCAL).config(&table).pools(pools);
    builder.env("REGISTRY_PASSWORD", PASSWORD).start().await
}

fn prepare(gateway: &Gateway, images: &[String]) -> String {
    let list = gateway.folder().join("images.txt");
    fs::write(&list, images.join("\n")).unwrap();
    run(gateway.cli(&["images", "prepare"]).arg(list))
}

#[tokio::test]
async fn only_listed_keys_get_an_image_from_the_registry_the_cache_or_a_pool() {
    let registry = Registry::private().await;
    let image = registry.push("task:1", named("secret"));
    let rest = format!("keys = ['team-*']\n[images]\nalias = '{image}'");
    let pool = format!(
        "[[pools]]\nbackend = 'local'\nimage = '{image}'\nsize = 1\ncpus = 1\nmemory = '2G'"
    );
    let gateway = gateway_with_login(registry.address(), &rest, &pool).await;
    let pooled = "SELECT COUNT(*) FROM sandboxes WHERE owner = '(pool)' AND state = 'running'";
    eventually("the pool is full", async || gateway.count(pooled).await == 1).await;
    let listed = gateway.with_key(&gateway.key(&["team-a"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);

    for name in [image.as_str(), "alias"] {
        assert!(failure(&other, json!({"image": name})).await.contains("denied access"));
        let cause = failure(&other, json!({"image": name, "pull": "never"})).await;
        assert!(cause.contains("not in the cache"), "{cause}");
    }
    // A registry that lists the same layer, but does not have it.
    let elsewhere = Registry::public().await;
    let lookalike = elsewhere.push("task:1", named("secret"));
    fs::remove_file(elsewhere.layer_file(&lookalike, 1)).unwrap();
    assert!(failure(&other, json!({"image": lookalike})).await.contains("BlobUnknown"));

    assert_eq!(name_in(&listed, json!({"image": "alias"})).await, "secret");
    let taken = "SELECT COUNT(*) FROM sandboxes WHERE owner = '(pool)' AND state NOT IN ('running', 'starting')";
    assert_eq!(gateway.count(taken).await, 1);
    assert_eq!(
        name_in(&listed, json!({"image": image, "pull": "never", "cpus": 2})).await,
        "secret"
    );

    // A caller's own login takes precedence, right or wrong.
    let wrong = json!({"image": image, "registry_login": {"username": USER, "password": "wrong"}});
    assert!(failure(&listed, wrong).await.contains("denied access"));
    assert_eq!(name_in(&other, json!({"image": image, "registry_login": login()})).await, "secret");

    let encoded = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
    let mut grep = Command::new("grep");
    grep.args(["-rlF", "-D", "skip", "-e", PASSWORD, "-e", &encoded]).arg(gateway.folder());
    assert_eq!(String::from_utf8_lossy(&grep.output().unwrap().stdout), "");
}

#[tokio::test]
async fn five_hundred_private_images_are_prepared_for_admins_alone_by_default() {
    let registry = Registry::private().await;
    registry.push("task:1", named("secret"));
    let images = Vec::from_iter((0..500).map(|n| registry.copy("task", &format!("task-{n}"), "1")));
    let gateway = gateway_with_login(registry.address(), "", "").await;
    assert_eq!(prepare(&gateway, &images).matches(": ready").count(), 500);

    drop(registry);
    let admin = gateway.with_key(&gateway.key(&["boss", "--admin"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);
    let start = json!({"image": images[499], "pull": "never"});
    assert_eq!(name_in(&admin, start.clone()).await, "secret");
    assert!(failure(&other, start).await.contains("not in the cache"));
}

#[tokio::test]
async fn a_credential_helper_is_asked_again_when_its_answer_is_refused() {
    let (registry, folder) = (Registry::private().await, TempDir::new().unwrap());
    let images = ["a", "b"].map(|name| registry.push(&format!("{name}:1"), named(name)));
    let (helper, calls) =
        (folder.path().join("docker-credential-test"), folder.path().join("calls"));
    let script = format!(
        r#"#!/bin/sh
        [ -e {calls} ] && secret='{PASSWORD}' || secret=expired
        echo "$1 $(cat)" >>{calls}
        echo '{{"Username": "{USER}", "Secret": "'"$secret"'"}}'"#,
        calls = calls.display()
    );
    fs::write(&helper, script).unwrap();
    fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
    let file = json!({"auths": {registry.address(): {}}, "credsStore": "test"});
    fs::write(folder.path().join("config.json"), file.to_string()).unwrap();

    let folder = folder.path().display();
    let gateway = Gateway::builder()
        .backends(&format!("docker_config = '{folder}'\ndocker_config_keys = ['*']\n{LOCAL}"))
        .env("PATH", &format!("{folder}:{}", std::env::var("PATH").unwrap()));
    let gateway = gateway.start().await;
    let anyone = gateway.with_key(&gateway.key(&["anyone"]).await);
    assert_eq!(name_in(&anyone, json!({"image": images[0]})).await, "a");
    assert_eq!(name_in(&anyone, json!({"image": images[1]})).await, "b");
    assert_eq!(
        fs::read_to_string(calls).unwrap(),
        format!("get {}\n", registry.address()).repeat(2)
    );
}

#[tokio::test]
async fn a_login_reaches_no_redirect_mirror_or_unlisted_token_server() {
    let logins_seen = Arc::new(Mutex::new(Vec::new()));
    let seen = logins_seen.clone();
    let other = serve_in_background(Router::new().fallback(async move |request: Request| {
        let path = request.uri().path().to_owned();
        if request.headers().contains_key(header::AUTHORIZATION) {
            seen.lock().unwrap().push(path.clone());
        }
        match path.as_str() {
            "/first-hop" => Redirect::temporary("/second-hop").into_response(),
            _ => (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic realm=x")])
                .into_response(),
        }
    }));
    let registry = serve_in_background(Router::new().fallback(async move |request: Request| {
        if request.headers().contains_key(header::AUTHORIZATION) {
            return Redirect::temporary(&format!("http://{other}/first-hop")).into_response();
        }
        let challenge = match request.uri().path().contains("/bearer/") {
            true => format!(r#"Bearer realm="http://{other}/token""#),
            false => "Basic realm=x".into(),
        };
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, challenge)]).into_response()
    }));
    let start = |repository| json!({"image": format!("{registry}/{repository}:1")});

    let mirror = format!("[images]\n'{registry}/mirrored*' = '{other}/mirrored*'");
    let gateway = gateway_with_login(&registry.to_string(), &mirror, "").await;
    assert!(failure(&gateway, start("redirected")).await.contains("denied access"));
    assert!(failure(&gateway, start("mirrored")).await.contains("denied access"));
    assert!(failure(&gateway, start("bearer")).await.contains("`token_hosts`"));
    assert!(logins_seen.lock().unwrap().is_empty());

    let listed = format!("token_hosts = ['{other}']");
    let gateway = gateway_with_login(&registry.to_string(), &listed, "").await;
    assert!(failure(&gateway, start("bearer")).await.contains("denied access"));
    assert_eq!(*logins_seen.lock().unwrap(), ["/token"]);
}
