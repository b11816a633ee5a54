//! E2B's signed file URLs name no sandbox and need no key, so anyone can make the gateway search for one.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use reqwest::Method;
use sandgate_harness::{Gateway, Reply, block_on, json};
use sha2::{Digest, Sha256};

use crate::{database::Database, on_local};

const FILE: &str = "/tmp/note";
const ROWS: u64 = 20_000;
/// What Postgres sends for a list of all ids: for each, 32 characters and 11 bytes of framing.
const BYTES_OF_ALL_IDS: u64 = ROWS * 43;

/// Copies of a paused sandbox's row. They have no machines, so they are deleted before the gateway's clean-up.
struct PausedRows<'a>(&'a Gateway);

impl<'a> PausedRows<'a> {
    async fn insert(gateway: &'a Gateway) -> Self {
        gateway.sandbox().await.post("/pause", json!({})).await.ok();
        let insert = format!(
            "INSERT INTO sandboxes
             SELECT copied.*
             FROM sandboxes AS paused,
                  (SELECT lpad(n::text, 32, '0') AS id FROM generate_series(1, {ROWS}) AS n) AS fresh,
                  jsonb_populate_record(paused, jsonb_build_object(
                      'id', fresh.id, 'machine', fresh.id,
                      'record', replace(paused.record, paused.id, fresh.id))) AS copied
             WHERE paused.state = 'paused'"
        );
        gateway.execute(&insert).await;
        Self(gateway)
    }
}

impl Drop for PausedRows<'_> {
    fn drop(&mut self) {
        block_on(self.0.execute("DELETE FROM sandboxes WHERE id LIKE '0000000000000000%'"));
    }
}

async fn download(gateway: &Gateway, token: &str) -> Reply {
    let digest = Sha256::digest(format!("{FILE}:read::{token}"));
    let signature = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
    let query = [("path", FILE), ("signature", &signature)];
    Reply::to(gateway.request(Method::GET, "/files").query(&query)).await
}

#[tokio::test]
async fn wrong_signatures_do_not_each_read_every_id_and_right_ones_keep_working() {
    let mut gateway = on_local().start().await;
    let database = Database::interpose(&mut gateway);
    let _rows = PausedRows::insert(&gateway).await;
    let created = gateway.post("/v2/sandboxes", json!({"templateID": "host"})).await.ok();
    gateway.attach(&created["sandboxID"]).write(FILE, "content").await.ok();
    let token = created["envdAccessToken"].as_str().unwrap();

    let bytes_before = database.bytes_sent();
    for attempt in 1..=200 {
        let refusal = download(&gateway, &format!("wrong-{attempt}")).await;
        assert_eq!(refusal.status, 401, "{refusal:?}");
        assert_eq!(download(&gateway, token).await.text(), "content");
        let reads = (database.bytes_sent() - bytes_before) / BYTES_OF_ALL_IDS;
        assert!(reads < 20, "{attempt} wrong signatures caused {reads} reads of all ids");
    }
    assert_eq!(download(&gateway.replica(), token).await.text(), "content");
}
