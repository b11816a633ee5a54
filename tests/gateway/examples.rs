//! Every example in the OpenAPI document runs, once its ids are filled in.

use sandgate_harness::{Gateway, json};

use crate::routes::{self, Ids, Route, succeeded};

/// The examples that a reader would have run first.
fn earlier(route: &str) -> &'static [&'static str] {
    match route {
        "wait_for_process" | "follow_output" | "write_input" | "read_output"
        | "resize_terminal" | "signal_process" => &["start_process"],
        "move" => &["write_file", "make_folder"],
        "watch_folder" | "remove" => &["make_folder"],
        "close_session" | "rock_close_session" => &["rock_create_session"],
        "get_snapshot" | "delete_snapshot" => &["take_snapshot"],
        "remove_image" => &["build_image"],
        "get_budget" | "delete_budget" => &["set_budget"],
        "rock_restart" | "rock_restart_by_path" | "rock_delete" => &["rock_stop"],
        "rock_commit_status" => &["rock_commit"],
        "rock_get_env" | "rock_delete_env" => &["rock_register_env"],
        "e2b_read_file" => &["e2b_write_files"],
        "e2b_move" => &["e2b_write_files", "e2b_make_dir"],
        "e2b_remove" => &["e2b_make_dir"],
        "e2b_watcher_events" | "e2b_remove_watcher" => &["e2b_create_watcher"],
        "e2b_set_retention" => &["e2b_pause"],
        "e2b_build_template" | "e2b_build_status" | "e2b_delete_template" => &["e2b_add_template"],
        _ => &[],
    }
}

/// Words of the refusal, for those that need more than a gateway. `tests/behaviour` and `tests/sdk`
/// give them a server or GEM.
fn lacks(route: &str) -> Option<&'static str> {
    Some(match route {
        "call_port" | "rock_proxy" | "rock_vnc" => "port_closed",
        "connect_port" | "rock_portforward" => "WebSocket",
        "rock_gem_make" => "gem_image",
        "rock_gem_reset" | "rock_gem_step" | "rock_gem_list" => "nothing listens",
        "rock_archive" => "Failed",
        _ => return None,
    })
}

async fn sandbox_for(gateway: &Gateway, route: &Route) -> Ids {
    let mut ids = Ids { sandbox: format!("demo-{:08x}", rand::random::<u32>()), ..Ids::default() };
    let start = match route.id.split('_').next().unwrap() {
        _ if route.id == "rock_start_async" => return ids,
        "rock" => "rock_start_async",
        "e2b" => "e2b_create",
        _ => "start",
    };
    ids.learn_from(gateway, routes::named(start)).await;
    let mut process = match route.id.as_str() {
        "e2b_resize_terminal" => {
            json!({"tag": "terminal", "terminal": {"columns": 80, "rows": 24}})
        }
        "e2b_connect_process" => json!({"tag": "hello", "stdin": true}),
        _ if route.takes_token() => json!({"tag": "demo", "stdin": true}),
        _ => return ids,
    };
    process["command"] = "cat".into();
    gateway.attach(&json!(ids.sandbox)).post("/processes", process).await.ok();
    ids
}

#[tokio::test]
async fn every_example_runs() {
    let gateway = Gateway::start().await;
    let mut faults = Vec::new();
    for route in routes::all() {
        let mut ids = sandbox_for(&gateway, route).await;
        for earlier in earlier(&route.id) {
            ids.learn_from(&gateway, routes::named(earlier)).await;
        }
        let reply = route.call(&gateway, &ids).await;
        let as_expected = match lacks(&route.id) {
            Some(words) => !succeeded(&reply) && reply.text().contains(words),
            None => succeeded(&reply),
        };
        faults.extend((!as_expected).then(|| format!("{}: {reply:?}", route.id)));
        gateway.attach(&json!(ids.sandbox)).stop().await;
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
