//! Every route of every dialect, with no key, a revoked key and another tenant's key.

use sandgate_harness::{Client, Gateway, eventually, json};

use crate::routes::{self, Ids, succeeded};

const PUBLIC: [&str; 2] = ["health", "ready"];
/// As on ROCK, these succeed for a sandbox that does not exist.
const SUCCEED_FOR_ANY_ID: [&str; 3] = ["rock_stop", "rock_delete", "rock_is_alive"];

async fn property_of(client: &Client) -> Ids {
    let mut ids = Ids::default();
    for route in ["e2b_create", "take_snapshot", "e2b_add_template", "rock_register_env"] {
        ids.learn_from(client, routes::named(route)).await;
    }
    ids
}

#[tokio::test]
async fn no_route_serves_a_stranger_a_revoked_key_or_another_tenant() {
    let gateway = Gateway::start().await;
    let owner = gateway.with_key(&gateway.key(&["rightful-owner"]).await);
    let other = gateway.with_key(&gateway.key(&["other"]).await);
    let revoked = gateway.with_key(&gateway.key(&["revoked"]).await);
    let (owned, formerly_owned) = (property_of(&owner).await, property_of(&revoked).await);
    let mut with_own_token = Ids::default();
    with_own_token.learn_from(&other, routes::named("e2b_create")).await;
    let (mut with_foreign_token, mut without_token) = (owned.clone(), owned.clone());
    (with_foreign_token.token, without_token.token) = (with_own_token.token, String::new());
    assert!(gateway.cli(&["keys", "revoke", "revoked"]).status().unwrap().success());
    eventually("it is revoked", async || revoked.get("/v1/backends").await.status == 401).await;

    let mut faults = Vec::new();
    for route in routes::all().iter().filter(|route| !PUBLIC.contains(&route.id.as_str())) {
        for (who, client, ids) in
            [("no key", &*gateway, &without_token), ("a revoked key", &revoked, &formerly_owned)]
        {
            let reply = route.call(client, ids).await;
            faults.extend((reply.status != 401).then(|| format!("{}, {who}: {reply:?}", route.id)));
        }
        let reply = route.call(&other, &with_foreign_token).await;
        let must_fail = route.takes_token() || route.names_a_sandbox_or_snapshot();
        let shows = |text: &str| reply.text().contains(text);
        let served = if must_fail && !SUCCEED_FOR_ANY_ID.contains(&route.id.as_str()) {
            succeeded(&reply)
        } else {
            !must_fail && (shows(&owned.sandbox) || shows(&owned.snapshot))
        };
        if served || shows("rightful-owner") || shows(&owned.token) {
            faults.push(format!("{}, another key: {reply:?}", route.id));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");

    let sandbox = owner.attach(&json!(owned.sandbox));
    assert_eq!(sandbox.sh("ls -A /tmp").await, "");
    for route in ["get_snapshot", "e2b_build_status", "rock_get_env"] {
        owned.clone().learn_from(&owner, routes::named(route)).await;
    }
}
