//! The interface between the gateway and a service that runs sandboxes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use sandgate_model::{
    DeploymentId, EndReason, Image, ImageConfig, Keeps, OperatorLogin, Resources, SandboxId, Spec,
    StorageRegistry,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};

use crate::{Audience, BackendError, CachedImage, Described, NewSnapshot, Saved, error::Result};

/// Manages machines: the pods, VMs or sets of namespaces that sandboxes run in. Every method is
/// safe to repeat. Every method is also safe to cancel, as long as `destroy` is called afterwards.
///
/// The optional operations fail by default. A backend that implements an optional operation also
/// declares it in [`Capabilities`].
#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Returns the resources that a machine for this launch would really get, which are the ones
    /// billed and reported. Fails if the backend can never provide them, as with a GPU. Does no
    /// I/O.
    fn allocate(&self, launch: &Launch) -> Result<Resources>;

    /// Why the backend cannot take this launch at present, although [`Self::allocate`] accepts it.
    /// The gateway then routes the start elsewhere. Does no I/O.
    fn refusal(&self, _launch: &Launch) -> Option<String> {
        None
    }

    /// Limitations that the backend has found while running, in addition to
    /// [`Capabilities::limitations`]. Does no I/O.
    fn current_limitations(&self) -> Vec<String> {
        Vec::new()
    }

    /// Starts the backend's own background work. Only `serve` calls this, because other commands
    /// would exit in the middle of that work.
    fn start_monitoring(&self) {}

    /// Whether the image would first have to be converted to the backend's own format, which takes
    /// much longer than a pull. If so, the gateway tries other backends first.
    async fn must_build(&self, _launch: &Launch) -> bool {
        false
    }

    /// Whether two launches with the same image and size get identical machines, even if their
    /// owners differ. Only then can a machine pooled for the first launch serve the second. Does no
    /// I/O.
    fn interchangeable(&self, _first: &Launch, _second: &Launch) -> bool {
        true
    }

    /// Creates a machine, and returns once `connect` can reach its sandbox agent. If this call is
    /// cancelled, any image pull that it started continues, so that the next start can use the
    /// image.
    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created>;

    /// Opens a byte stream to the sandbox agent. Several streams may be open at once, from
    /// different replicas.
    async fn connect(&self, machine: &Machine) -> Result<Connection>;

    /// Reports [`Health::Gone`] or [`Health::Ended`] only on a definite, current answer.
    async fn inspect(&self, machine: &Machine) -> Result<Health>;

    /// Lists this deployment's machines, whatever their health. The list may be out of date, so a
    /// machine that is missing from it may still exist.
    async fn list(&self) -> Result<Vec<Machine>>;

    /// Removes a machine and everything that belongs to it. Also succeeds if the machine is already
    /// gone or was only partly created.
    async fn destroy(&self, machine: &Machine) -> Result<()>;

    /// Checks the backend's credentials and permissions. The error says how to get what is missing.
    async fn check(&self) -> Result<()> {
        self.list().await.map(drop)
    }

    /// Fetches an image before any start needs it. Every API key may then use the image, or, if it
    /// has an operator's login, every key that may use that login.
    async fn prepare(&self, _image: &Image, _size: &Resources, _progress: &Progress) -> Result<()> {
        Err(BackendError::unsupported("prepare an image"))
    }

    /// Suspends the machine, keeping what [`Capabilities::pause`] says.
    async fn pause(&self, _machine: &Machine) -> Result<()> {
        Err(BackendError::unsupported("pause a sandbox"))
    }

    /// Ends the machine's processes, keeping what [`Capabilities::halt`] says.
    async fn halt(&self, _machine: &Machine) -> Result<()> {
        Err(BackendError::unsupported("keep a stopped sandbox"))
    }

    /// Undoes `pause` or `halt`, and returns once `connect` can reach the sandbox agent.
    async fn resume(
        &self,
        _machine: &Machine,
        _lifetime_left: Duration,
        _progress: &Progress,
    ) -> Result<()> {
        Err(BackendError::unsupported("resume a sandbox"))
    }

    /// For a service that keeps a machine's last saved state while the machine runs on, and offers
    /// to resume that state after the machine has ended. Returns the time, by the service's own
    /// clock, up to which a saved state is known to be out of date.
    ///
    /// The gateway asks after each resume and snapshot, before that snapshot can be deleted. It
    /// stores the latest answer, and passes it back as [`Machine::stale_until`].
    async fn stale_until(&self, _machine: &Machine) -> Result<Option<Timestamp>> {
        Ok(None)
    }

    /// Saves what [`Capabilities::snapshot`] says and leaves the machine as it was.
    ///
    /// If this call fails or is cancelled, or the gateway dies during it, all or part of the snapshot may
    /// remain. The caller should therefore record its id first, and pass it to [`Self::delete_snapshot`] if no
    /// handle came back. An incomplete snapshot can never be started or committed.
    async fn snapshot(&self, _machine: &Machine, _new: &NewSnapshot) -> Result<Saved> {
        Err(BackendError::unsupported("take a snapshot"))
    }

    /// Reads the configuration of an image or a snapshot, pulling the image if that is how the
    /// backend gets it. `owner` is as in [`Launch`].
    async fn describe(
        &self,
        _source: &Source,
        _owner: Option<&str>,
        _progress: &Progress,
    ) -> Result<Described> {
        Err(BackendError::unsupported("read an image's configuration"))
    }

    /// Like [`Self::snapshot`], but without a machine: the snapshot has the files of `source`, or
    /// none at all, and the configuration `config`.
    async fn derive(
        &self,
        _source: Option<&Source>,
        _owner: Option<&str>,
        _config: &ImageConfig,
        _new: &NewSnapshot,
    ) -> Result<Saved> {
        Err(BackendError::unsupported("build a Dockerfile"))
    }

    /// False if the snapshot's files are known to be gone, as after somebody has emptied the data folder.
    fn has_snapshot(&self, _handle: &str) -> bool {
        true
    }

    /// Returns once the snapshot would survive a power cut. The gateway does not call this for a
    /// temporary snapshot, such as the one that a fork starts from.
    async fn flush_snapshot(&self, _handle: &str) -> Result<()> {
        Ok(())
    }

    /// Deletes a snapshot, complete or not. `handle` is either the handle that [`Self::snapshot`] returned,
    /// or the text of the id that it was given. Succeeds if there is no such snapshot, and works
    /// whether or not the original machine still exists.
    ///
    /// A remote service may finish a snapshot after the gateway that asked for it has died. Before deleting
    /// by id, wait until that request must have ended.
    ///
    /// Machines that were started from the snapshot keep working. If they prevent the deletion, the error
    /// is retryable.
    async fn delete_snapshot(&self, _handle: &str) -> Result<()> {
        Err(BackendError::unsupported("take a snapshot"))
    }

    /// Pushes a snapshot's files to a registry as the image `target`. The caller must keep the snapshot
    /// until this returns.
    ///
    /// The original machine is not used, so it may be stopped or destroyed during the push.
    async fn commit(&self, _snapshot: &Source, _target: &Image) -> Result<()> {
        Err(BackendError::unsupported("commit a sandbox to an image"))
    }

    /// Lists the images that the backend has pulled or imported, if it manages their disk space itself.
    /// It can name an image's audience only if that is among `known`.
    async fn cached_images(&self, _known: &[Audience]) -> Result<Vec<CachedImage>> {
        Ok(Vec::new())
    }

    /// Removes the image's names, and its files unless something else needs them.
    async fn remove_cached_image(&self, _image: &CachedImage) -> Result<()> {
        Ok(())
    }
}

/// The information that every backend gets when it is constructed.
#[derive(Clone, Debug)]
pub struct Context {
    /// The operator's name for this backend. Two backends never list each other's machines.
    pub name: String,
    pub deployment: DeploymentId,
    pub data_dir: PathBuf,
    pub storage: Option<Arc<StorageRegistry>>,
    pub logins: Vec<Arc<OperatorLogin>>,
}

impl Context {
    /// Without a storage registry or logins.
    pub fn new(name: String, deployment: DeploymentId, data_dir: PathBuf) -> Self {
        Self { name, deployment, data_dir, storage: None, logins: Vec::new() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    /// A machine can be reached only by the gateway process that created it, or by a later process
    /// that uses the same data folder.
    pub bound_to_node: bool,
    pub pause: Option<Keeps>,
    pub halt: Option<Keeps>,
    pub snapshot: Option<Keeps>,
    pub commit: bool,
    /// It has [`Backend::derive`], so it can build a Dockerfile.
    pub build: bool,
    /// It keeps no snapshots itself, and pushes them to the `[storage]` registry. Without one, it can
    /// neither snapshot, commit nor build.
    pub saves_to_storage: bool,
    /// The disk limit is set when the sandbox agent is configured, so a pooled machine can serve
    /// any disk size.
    pub limits_disk_through_agent: bool,
    /// The features that sandboxes lack on this backend, each with its remedy. They are logged at
    /// start-up.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub sandbox: SandboxId,
    /// The name of the caller's API key, if keys are enabled. Only this key may use an image that
    /// was pulled with the caller's credentials.
    pub owner: Option<String>,
    pub source: Source,
    pub spec: Spec,
    /// The gateway abandons the start after this long. A machine may then shut itself down if its
    /// sandbox agent has not been configured.
    pub startup_timeout: Duration,
    /// The image that a snapshot was made on. The backend's settings for that image apply.
    pub base_image: Option<String>,
    /// The machine runs a step of a Dockerfile. Its sandbox agent must be root, and the backend should
    /// add no files that an image would keep.
    pub for_build: bool,
}

impl Launch {
    /// A launch with no owner.
    pub fn new(sandbox: SandboxId, source: Source, spec: Spec, startup_timeout: Duration) -> Self {
        Self {
            sandbox,
            owner: None,
            source,
            spec,
            startup_timeout,
            base_image: None,
            for_build: false,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Image(Image),
    /// A handle from [`Backend::snapshot`].
    Snapshot(String),
}

#[derive(Clone, Debug, Default)]
pub struct Created {
    /// Anything besides the sandbox's id that the backend needs to find the machine. The gateway
    /// stores it in the database.
    pub handle: Option<String>,
    /// The machine's size, if it differs from what `allocate` returned.
    pub resources: Option<Resources>,
    /// The features that this sandbox lacks. They are shown in its status.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub sandbox: SandboxId,
    /// The handle from [`Created`], or `None` if `create` did not finish.
    pub handle: Option<String>,
    /// The latest time that [`Backend::stale_until`] has returned.
    pub stale_until: Option<Timestamp>,
}

impl Machine {
    /// A machine of which only the id is known.
    pub fn with_id(sandbox: SandboxId) -> Self {
        Self { sandbox, handle: None, stale_until: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Starting,
    Running,
    /// Paused or halted.
    Paused,
    /// The machine no longer runs, or is being deleted by somebody else.
    Ended {
        reason: EndReason,
        /// The backend's description of the cause.
        detail: String,
        at: Option<Timestamp>,
    },
    Gone,
}

/// The explanation for a sandbox agent that exited with
/// [`sandgate_link::calls::exit_status::MACHINE_OUT_OF_MEMORY`].
pub(crate) const MACHINE_OUT_OF_MEMORY: &str =
    "the machine ran out of memory, and the kernel killed one of this sandbox's processes";

/// The channel on which a slow operation reports what it is waiting for, such as
/// `pulling layer 2 of 5`. If a start times out, the last message is given as the reason.
pub type Progress = watch::Sender<String>;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub type Connection = Box<dyn Stream>;
