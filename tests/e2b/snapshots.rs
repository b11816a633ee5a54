//! Deleting a snapshot whose handle never reached the gateway's database.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use sandgate_backends::{Backend, Context, Launch, Machine, NewSnapshot, Source, e2b::E2bBackend};
use sandgate_model::{ByteSize, DeploymentId, Image, Resources, SandboxId, SnapshotId, Spec};

use sandgate_harness::{E2bStandIn, eventually, json};

use crate::IMAGE;

#[tokio::test]
async fn a_snapshot_can_be_deleted_by_its_id_alone() {
    let stand_in = E2bStandIn::start().await;
    stand_in.proxy.flaky.store(false, Relaxed);
    // Any variable that is set will do for a key.
    let config = json!({"api_url": stand_in.url, "sandbox_url": stand_in.url, "api_key_env": "PATH", "architecture": std::env::consts::ARCH});
    let (deployment, data_dir) = (DeploymentId::random(), stand_in.upstream.folder());
    let context = Context::new("cloud".into(), deployment, data_dir);
    let backend = E2bBackend::new(serde_json::from_value(config).unwrap(), &context).unwrap();

    let hour = Duration::from_secs(3600);
    let resources = Resources { millicpus: 1000, memory: ByteSize::gib(1), ..Resources::default() };
    let launch = Launch {
        sandbox: SandboxId::random(),
        owner: None,
        source: Source::Image(Image { reference: IMAGE.into(), ..Image::default() }),
        spec: Spec {
            resources,
            network: false,
            own_kernel: false,
            idle_timeout: hour,
            max_lifetime: hour,
        },
        startup_timeout: hour,
        base_image: None,
        for_build: false,
    };
    let handle = backend.create(&launch, &Default::default()).await.unwrap().handle;
    let machine = Machine { sandbox: launch.sandbox, handle, stale_until: None };
    let id = SnapshotId::random();
    backend.snapshot(&machine, &NewSnapshot { id: id.clone(), stored: None }).await.unwrap();
    backend.destroy(&machine).await.unwrap();
    let snapshots = async || stand_in.upstream.count("SELECT COUNT(*) FROM snapshots").await;
    assert_eq!(snapshots().await, 1);

    backend.delete_snapshot(id.as_str()).await.unwrap();
    eventually("the snapshot is gone", async || snapshots().await == 0).await;
    backend.delete_snapshot(id.as_str()).await.unwrap();
}
