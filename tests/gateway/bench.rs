//! `sandgate bench`. What it reports and leaves behind is tested, and never how fast anything is.

use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_harness::{Gateway, Value, eventually};

const ENDLESS: &str = "host --only command --samples 1000000";

async fn gateway() -> Gateway {
    let priced = "[backends.dear]\nkind = 'local'\nprice = { vcpu_hour = 36, gib_hour = 0 }";
    Gateway::builder().backends(priced).start().await
}

fn bench(gateway: &Gateway, arguments: &str) -> Command {
    let mut command = gateway.cli(&["bench", "--json"]);
    command.args(arguments.split(' ')).env("SANDGATE_URL", &gateway.url);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

async fn running(gateway: &Gateway) -> i64 {
    gateway.count("SELECT COUNT(*) FROM sandboxes WHERE active = 1").await
}

async fn report_after_clean_up(gateway: &Gateway, output: &Output) -> Value {
    assert_eq!(running(gateway).await, 0);
    assert_eq!(gateway.count("SELECT COUNT(*) FROM snapshots").await, 0);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[tokio::test]
async fn every_measure_is_taken_and_priced() {
    let gateway = gateway().await;
    let small = "host --backend dear --samples 2 --sandboxes 2 --steps 3 --max-usd 100";
    let output = bench(&gateway, small).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = report_after_clean_up(&gateway, &output).await;
    let rows = report["measures"].as_array().unwrap();
    assert_eq!(rows.len(), 16, "{report:#}");
    assert!(rows.iter().all(|row| row["p50_ms"].as_f64().unwrap() > 0.0), "{report:#}");
    assert_eq!(rows.iter().find(|row| row["measure"] == "rollout step").unwrap()["samples"], 6);
    let started = gateway.count("SELECT COUNT(*) FROM sandboxes").await;
    assert_eq!(report["backends"][0]["sandboxes"], started);
    assert!(report["backends"][0]["cost_usd"].as_f64().unwrap() > 0.0);
}

#[tokio::test]
async fn a_failure_is_reported_and_the_run_goes_on() {
    let gateway = gateway().await;
    let output = bench(&gateway, "host --only start,command --cpus 999").output().unwrap();
    assert!(!output.status.success());
    let report = report_after_clean_up(&gateway, &output).await;
    let rows = report["measures"].as_array().unwrap();
    assert_eq!(rows.len(), 2, "{report:#}");
    assert!(rows.iter().all(|row| row["note"].as_str().unwrap().contains("cpus")), "{report:#}");
}

#[tokio::test]
async fn the_cap_ends_a_run() {
    let gateway = gateway().await;
    let capped = format!("{ENDLESS} --backend dear --max-usd 0.001");
    let output = bench(&gateway, &capped).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("--max-usd"), "{output:?}");
    assert!(!output.status.success());
    report_after_clean_up(&gateway, &output).await;
}

#[tokio::test]
async fn an_interrupted_run_cleans_up() {
    let gateway = gateway().await;
    let run = bench(&gateway, &format!("{ENDLESS} --max-usd 100")).spawn().unwrap();
    eventually("a sandbox starts", async || running(&gateway).await > 0).await;
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    let output = run.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("interrupted"), "{output:?}");
    report_after_clean_up(&gateway, &output).await;
}
