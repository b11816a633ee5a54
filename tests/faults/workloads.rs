//! Workloads and clients that ask for too much harm only themselves.

use std::time::Duration;

use futures::{StreamExt, stream};
use reqwest::Body;
use sandgate_harness::{Gateway, json};
use tokio::time::{Instant, sleep_until};

use crate::{memory_mib, on_local};

/// Past any of the usual limits on a whole request, which are 30 to 60 s.
const SLOW_UPLOAD: Duration = Duration::from_secs(90);

#[tokio::test]
async fn a_gibibyte_goes_up_slowly_and_endless_output_comes_down_in_flat_memory() {
    static MEBIBYTE: [u8; 1 << 20] = [0; 1 << 20];
    let gateway = on_local().start().await;
    let sandbox = gateway.sandbox().await;
    let (before, began) = (memory_mib(&gateway, "VmHWM"), Instant::now());
    let trickle = stream::iter(0..1024).then(move |index| async move {
        sleep_until(began + SLOW_UPLOAD * index / 1024).await;
        std::io::Result::Ok(&MEBIBYTE[..])
    });
    let flood = async {
        let flooded = on_local().config("[sandboxes]\nmax_output = '1Mi'").start().await;
        let (sandbox, before) = (flooded.sandbox().await, memory_mib(&flooded, "VmHWM"));
        let output = sandbox.run("yes | head -c 2000000000; echo END; (exit 4)").await;
        assert!(
            output.truncated && output.exit_code == Some(4) && output.stdout.ends_with("END\n")
        );
        assert!(memory_mib(&flooded, "VmHWM") < before + 64);
    };
    tokio::join!(sandbox.write("/tmp/large", Body::wrap_stream(trickle)), flood).0.ok();
    assert_eq!(sandbox.sh("stat -c %s /tmp/large").await, (1 << 30).to_string());
    assert!(memory_mib(&gateway, "VmHWM") < before + 64);
}

#[tokio::test]
async fn a_sandbox_that_wrecks_itself_can_be_stopped_and_its_neighbour_works_on() {
    let few_processes = "[backends.local]\nkind = 'local'\nmax_processes = 64";
    let gateway = Gateway::builder().backends(few_processes).start().await;
    let neighbour = gateway.sandbox().await;
    for wreck in [
        "for _ in $(seq 500); do sleep 600 & done",
        "cat /dev/zero >/dev/shm/full",
        "rm -rf /etc /tmp /.sandgate /usr/bin",
    ] {
        let sandbox = gateway.sandbox_with(json!({"memory": "128Mi", "cpus": 0.5})).await;
        sandbox.exec(json!({"command": wreck, "timeout_s": 20})).await;
        assert_eq!(neighbour.sh("ls /usr/bin/env").await, "/usr/bin/env");
        assert_eq!(sandbox.stop().await["state"], "stopped");
    }
}
