//! During a rolling upgrade, a gateway updates rows that a newer version wrote.

use sandgate_harness::{Gateway, Value, json};

/// JSON pointers to the objects of a record that a newer version may add fields to.
const OBJECTS: [&str; 4] = ["", "/placement", "/terms", "/spec"];

async fn only_record(gateway: &Gateway) -> Value {
    let select = sqlx::query_scalar::<_, String>("SELECT record FROM sandboxes");
    serde_json::from_str(&select.fetch_one(&mut gateway.database().await).await.unwrap()).unwrap()
}

#[tokio::test]
async fn unknown_fields_of_a_record_survive_a_pause_a_resume_and_a_stop() {
    let mut gateway = Gateway::start().await;
    let sandbox = gateway.sandbox().await;
    let added = |object: &str| json!({"in": object, "values": [1, null, "text"]});

    // The gateway is down meanwhile, so that it cannot overwrite the edit with an earlier read.
    gateway.kill();
    let mut record = only_record(&gateway).await;
    for object in OBJECTS {
        record.pointer_mut(object).unwrap()["added_later"] = added(object);
    }
    let update = sqlx::query("UPDATE sandboxes SET record = $1").bind(record.to_string());
    update.execute(&mut gateway.database().await).await.unwrap();
    gateway.restart();

    let assert_kept = async |after: &str| {
        let record = only_record(&gateway).await;
        for object in OBJECTS {
            let found = record.pointer(&format!("{object}/added_later"));
            assert_eq!(found, Some(&added(object)), "after the {after}");
        }
    };
    sandbox.post("/pause", json!({})).await.ok();
    assert_kept("pause").await;
    sandbox.post("/resume", json!({})).await.ok();
    assert_kept("resume").await;
    sandbox.stop().await;
    assert_kept("stop").await;
}
