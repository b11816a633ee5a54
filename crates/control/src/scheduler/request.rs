//! A start as a caller asks for it, in any dialect.

use std::time::Duration;

use sandgate_link::calls::Env;
use sandgate_model::{
    ByteSize, Image, Keeps, Resources, SandboxId, SnapshotId, Spec, Tags, Terms, check_text,
};
use serde::{Serialize, Serializer};

use crate::{
    Error, Result,
    auth::Caller,
    digest::{digest, stable_digest},
    settings::{Settings, check_env},
};

/// The fields, at any depth, that stored digests have always included. Never add to them.
const DIGESTED_FIELDS: &str = "origin Image copy_of image_name id idempotency_key backend cpus burst_cpus \
    memory disk gpus gpu_model network own_kernel idle_timeout max_lifetime startup_timeout keep_stopped_for \
    terms run_for pause_at_deadline wake_on_call keep_paused_for public_ports login user folder env tags \
    experiment namespace labels";
const MAX_GPUS: u32 = 64;

/// What is left out comes from the snapshot, if there is one, and else from the [`Settings`].
#[derive(Clone, Default, Serialize)]
pub struct StartRequest {
    pub origin: Origin,
    /// The sandbox that this is a fork of.
    pub copy_of: Option<SandboxId>,
    /// What lists and reports call the origin, if not by its image.
    pub image_name: Option<String>,
    pub id: Option<SandboxId>,
    /// A repeat with the same key gives the same sandbox.
    pub idempotency_key: Option<String>,
    /// Pins the backend.
    pub backend: Option<String>,
    pub cpus: Option<f64>,
    /// A higher limit than `cpus`, which is then only what is billed.
    pub burst_cpus: Option<f64>,
    pub memory: Option<ByteSize>,
    pub disk: Option<ByteSize>,
    pub gpus: u32,
    pub gpu_model: Option<String>,
    pub network: Option<bool>,
    pub own_kernel: bool,
    pub idle_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    pub startup_timeout: Option<Duration>,
    /// Keeps the files this long after a stop, where the backend can, so that it can be restarted.
    pub keep_stopped_for: Option<Duration>,
    pub terms: Terms,
    /// A pause at its deadline must keep its processes, and not only its files.
    #[serde(skip)]
    pub pause_keeps_processes: bool,
    pub env: Env,
    pub tags: Tags,
    /// Also runs the image's own command.
    pub entrypoint: bool,
    #[serde(skip)]
    pub build: BuildStart,
}

/// What the builder adds to a start. No dialect can set it.
#[derive(Clone, Default)]
pub struct BuildStart {
    /// See [`sandgate_backends::Launch::for_build`].
    pub(crate) is_for_dockerfile: bool,
    /// Pins the image to the content that the build was planned for.
    pub(crate) digest: Option<String>,
}

#[derive(Clone, Serialize)]
pub enum Origin {
    Image(#[serde(serialize_with = "reference_alone")] Image),
    Snapshot(SnapshotId),
}

impl Default for Origin {
    fn default() -> Self {
        Self::Image(Image::default())
    }
}

fn reference_alone<S: Serializer>(image: &Image, to: S) -> std::result::Result<S::Ok, S::Error> {
    image.reference.serialize(to)
}

impl StartRequest {
    pub(crate) fn check(&self) -> Result<()> {
        if let Origin::Image(image) = &self.origin {
            check_text("image", &image.reference)?;
            if image.reference.trim().is_empty() {
                return Err(Error::invalid("image", "must not be empty"));
            }
        }
        let times = [
            ("idle timeout", self.idle_timeout),
            ("maximum lifetime", self.max_lifetime),
            ("start-up timeout", self.startup_timeout),
        ];
        if let Some((field, _)) = times.iter().find(|(_, time)| *time == Some(Duration::ZERO)) {
            return Err(Error::invalid(field, "must be above zero"));
        }
        if self.gpus > MAX_GPUS {
            return Err(Error::invalid("gpus", format_args!("at most {MAX_GPUS}")));
        }
        check_env(&self.env)?;
        Ok(self.tags.check()?)
    }

    pub(crate) fn spec(&self, inherited: Option<&Spec>, settings: &Settings) -> Result<Spec> {
        let base = inherited.cloned().unwrap_or_else(|| Spec {
            resources: Resources { memory: settings.memory, ..Resources::default() },
            network: true,
            own_kernel: false,
            idle_timeout: settings.idle_timeout_s.0,
            max_lifetime: settings.max_lifetime_s.0,
        });
        let cpus = self.cpus.or(inherited.map(|spec| spec.resources.cpus()));
        let memory = settings.checked_memory(self.memory.unwrap_or(base.resources.memory))?;
        let millicpus = settings.to_millicpus("cpus", cpus.unwrap_or(settings.cpus))?;
        let burst =
            self.burst_cpus.map(|cpus| settings.to_millicpus("CPU limit", cpus)).transpose()?;
        Ok(Spec {
            resources: Resources {
                millicpus,
                burst_millicpus: burst.or(base.resources.burst_millicpus).map(|n| n.max(millicpus)),
                memory,
                disk: self.disk.or(base.resources.disk),
                gpus: self.gpus.max(base.resources.gpus),
                gpu_model: self.gpu_model.clone().or(base.resources.gpu_model),
            },
            network: self.network.unwrap_or(base.network),
            own_kernel: self.own_kernel || base.own_kernel,
            idle_timeout: (self.idle_timeout.unwrap_or(base.idle_timeout))
                .min(settings.max_idle_timeout_s.0),
            max_lifetime: (self.max_lifetime.unwrap_or(base.max_lifetime))
                .min(settings.max_lifetime_s.0),
        })
    }

    /// An idempotency key determines the id, so the store's primary key is what stops a second sandbox.
    pub(crate) fn sandbox_id(&self, caller: &Caller) -> SandboxId {
        let derived = || Some(digest(&(caller.key(), self.idempotency_key.as_ref()?)).into());
        self.id.clone().or_else(derived).unwrap_or_else(SandboxId::random)
    }

    /// The idempotency key is hashed with the rest and is not stored, so the digest reveals nothing of `env`.
    pub(crate) fn digest(&self) -> Option<String> {
        self.idempotency_key.as_ref()?;
        let mut request = self.clone();
        if self.copy_of.is_some() {
            // These come from the original at each repeat of a fork, and may differ.
            (request.origin, request.env) = Default::default();
        }
        let fields = Vec::from_iter(DIGESTED_FIELDS.split_whitespace());
        Some(hex::encode(stable_digest(&request, &fields)))
    }
}

/// The operation that a backend lacks if its pause does not keep this much.
pub(crate) fn pause_keeping(least: Keeps) -> &'static str {
    match least {
        Keeps::Processes => "pause a sandbox with its processes",
        Keeps::Files => "pause a sandbox with all of its files",
        Keeps::Workspace => "pause a sandbox",
    }
}
