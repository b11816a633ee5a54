use sandgate_model::{ByteSize, Spec};

use super::*;
use crate::{Context, Source};

fn launch(resources: Resources) -> Launch {
    let hour = Duration::from_secs(3600);
    let resources = Resources { millicpus: 2000, memory: ByteSize::gib(8), ..resources };
    Launch {
        sandbox: "Job_1.a".parse().unwrap(),
        owner: Some("team".into()),
        source: Source::Image(Image::default()),
        spec: Spec {
            resources,
            network: true,
            own_kernel: false,
            idle_timeout: hour,
            max_lifetime: hour,
        },
        startup_timeout: Duration::from_secs(60),
        base_image: None,
        for_build: false,
    }
}

fn pod(config: &str, launch: &Launch, image: &str) -> Result<Value> {
    let config: KubernetesConfig = toml::from_str(config).unwrap();
    let image = Image { reference: image.into(), ..Default::default() };
    let deployment = "d".parse().unwrap();
    let identity = Identity::new(&Context::new("b".into(), deployment, "".into()));
    Ok(json!(PodBuilder::new(&config, launch, &image)?.pod(&identity, Delivery::Streamed)))
}

#[test]
fn sizes_become_limits_with_small_requests() {
    let disk = Some(ByteSize::gib(50));
    let launch = launch(Resources { burst_millicpus: Some(4000), disk, ..Default::default() });
    let pod = pod("max_disk = '20G'", &launch, "a").unwrap();
    assert!(pod["metadata"]["name"].as_str().unwrap().starts_with("sg-job1a-"));
    assert_eq!(
        pod["spec"]["containers"][0]["resources"],
        json!({
            "limits": {"cpu": "4000m", "memory": "8Gi", "ephemeral-storage": "20Gi"},
            "requests": {"cpu": "100m", "memory": "524288Ki", "ephemeral-storage": "0"},
        })
    );
}

#[test]
fn a_profile_applies_only_where_both_its_lists_match() {
    let config = "
        template.spec.runtimeClassName = 'gvisor'
        profiles.docker = { docker = true, images = ['bench/*'], keys = ['team'] }";
    let privileged = |owner: Option<&str>, image| {
        let launch = Launch { owner: owner.map(Into::into), ..launch(Resources::default()) };
        let spec = &pod(config, &launch, image).unwrap()["spec"];
        assert_eq!(spec["runtimeClassName"], "gvisor");
        spec["containers"][0]["securityContext"]["privileged"] == true
    };
    assert!(privileged(Some("team"), "bench/a:1"));
    assert!(!privileged(Some("team"), "other/bench/a:1"));
    assert!(!privileged(Some("other"), "bench/a:1"));
    assert!(!privileged(None, "bench/a:1"));
}

#[test]
fn a_gpu_and_kata_are_given_as_configured_or_refused() {
    let gpu_model = Some("A100".into());
    let mut launch = launch(Resources { gpus: 2, gpu_model, ..Default::default() });
    launch.spec.own_kernel = true;
    let mut config = String::from("template.spec.nodeSelector.pool = 'sandboxes'\n");
    for (missing, value) in [
        ("kata_runtime_class", " = 'kata'"),
        ("gpus", ".resource = 'nvidia.com/gpu'"),
        ("gpus.models.A100", ".product = 'a100'"),
    ] {
        let refusal = pod(&config, &launch, "a").unwrap_err();
        assert!(refusal.message.ends_with(&format!("`{missing}`")), "{refusal}");
        config += &format!("{missing}{value}\n");
    }
    let spec = &pod(&config, &launch, "a").unwrap()["spec"];
    assert_eq!(spec["runtimeClassName"], "kata");
    assert_eq!(spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"], "2");
    assert_eq!(
        spec["nodeSelector"],
        json!({"pool": "sandboxes", "product": "a100", ARCHITECTURE: architecture()})
    );
}
