//! The types that every other crate shares. Nothing here does I/O.

mod budget;
mod glob;
mod http_url;
mod id;
mod image_config;
pub mod lifecycle;
mod meter;
mod money;
mod placement;
mod registry_login;
mod sandbox;
pub mod scheduling;
mod seconds;
mod size;
mod snapshot;
mod spec;
mod storage;
mod tags;
mod template;
mod terms;

pub use budget::{Budget, BudgetPeriod, Overrun, Standing};
pub use glob::glob;
pub use http_url::{HttpUrl, InvalidUrl};
pub use id::{DeploymentId, InvalidId, SandboxId, SnapshotId, TemplateId};
pub use image_config::{ImageConfig, architecture};
pub use lifecycle::{EndReason, Phase, Start, State};
pub use meter::Meter;
pub use money::{Money, Price, Rate};
pub use placement::{Placement, Step, Verdict};
pub use registry_login::{
    CredentialHelper, CredentialSource, Credentials, DOCKER_HUB, OperatorLogin, RegistryLogin,
    canonical_registry,
};
pub use sandbox::{MachineState, Sandbox, Transition, Version};
pub use seconds::{InvalidSeconds, Seconds};
pub use size::{ByteSize, InvalidSize};
pub use snapshot::{Snapshot, StoredImage};
pub use spec::{Image, Keeps, PullPolicy, Resources, Spec};
pub use storage::StorageRegistry;
pub use tags::{InvalidTag, Labels, Tags, check_text};
pub use template::{Build, Contents, InvalidTemplateName, Template, TemplateName};
pub use terms::{Login, Terms};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
