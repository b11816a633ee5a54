//! The seam between the gateway and a place that runs sandboxes.

use std::{path::PathBuf, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use sandgate_model::{
    DeploymentId, EndReason, Image, Keeps, Resources, SandboxId, SnapshotId, Spec,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};

use crate::{BackendError, error::Result};

/// Manages machines. Every method is safe to repeat, and safe to cancel as long as `destroy` follows.
///
/// The optional operations refuse by default; a backend that has one also declares it in [`Capabilities`].
#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// What a machine for this launch would really get, which is what is billed and reported. Refuses what
    /// the backend can never provide, such as a GPU. Does no I/O.
    fn allocate(&self, launch: &Launch) -> Result<Resources>;

    /// Whether the image would first have to be built into a form of the backend's own, which takes far
    /// longer than a pull. Other backends are then tried first.
    async fn must_build(&self, _launch: &Launch) -> bool {
        false
    }

    /// Whether launches of the same image and size get the same machine, although their owners differ.
    /// Only then is one served from a pool. Does no I/O.
    fn interchangeable(&self, _first: &Launch, _second: &Launch) -> bool {
        true
    }

    /// Makes a machine, and returns once `connect` can reach its agent. If this is cancelled, an image pull
    /// that it set off goes on, for the next start.
    async fn create(&self, launch: &Launch, progress: &Progress) -> Result<Created>;

    /// Opens a byte stream to the agent. Several may be open at once, from different replicas.
    async fn connect(&self, machine: &Machine) -> Result<Connection>;

    /// Reports [`Health::Gone`] or [`Health::Ended`] only on a definite, current answer.
    async fn inspect(&self, machine: &Machine) -> Result<Health>;

    /// This deployment's machines, in any health. It may lag, so absence from it proves nothing.
    async fn list(&self) -> Result<Vec<Machine>>;

    /// Removes a machine with all that belongs to it. One that is gone, or half made, is no error.
    async fn destroy(&self, machine: &Machine) -> Result<()>;

    /// Tries its credentials and rights, and says how to get what is missing.
    async fn check(&self) -> Result<()> {
        self.list().await.map(drop)
    }

    /// Fetches an image ahead of the starts that will want it, for every key's use.
    async fn prepare(&self, _image: &Image, _size: &Resources, _progress: &Progress) -> Result<()> {
        Err(BackendError::unsupported("prepare an image"))
    }

    /// Stops the machine from running, keeping what [`Capabilities::pause`] says.
    async fn pause(&self, _machine: &Machine) -> Result<()> {
        Err(BackendError::unsupported("pause a sandbox"))
    }

    /// Ends the machine's processes, keeping what [`Capabilities::halt`] says.
    async fn halt(&self, _machine: &Machine) -> Result<()> {
        Err(BackendError::unsupported("keep a stopped sandbox"))
    }

    /// Undoes `pause` or `halt`, and returns once `connect` can reach the agent.
    async fn resume(
        &self,
        _machine: &Machine,
        _lifetime_left: Duration,
        _progress: &Progress,
    ) -> Result<()> {
        Err(BackendError::unsupported("resume a sandbox"))
    }

    /// Saves what [`Capabilities::snapshot`] says and leaves the machine as it was. Returns the snapshot's
    /// handle.
    ///
    /// If this call fails or is cancelled, or the gateway dies during it, all or part of the snapshot may
    /// remain. The caller should therefore record `id` first, and pass it to [`Self::delete_snapshot`] if no
    /// handle came back. An incomplete snapshot can never be started or committed.
    async fn snapshot(&self, _machine: &Machine, _id: &SnapshotId) -> Result<String> {
        Err(BackendError::unsupported("take a snapshot"))
    }

    /// Returns once the snapshot would outlast a power cut. It is not called for a fork's.
    async fn flush_snapshot(&self, _handle: &str) -> Result<()> {
        Ok(())
    }

    /// Deletes a snapshot, complete or not. `handle` is either the handle that [`Self::snapshot`] returned,
    /// or the text of the [`SnapshotId`] that it was given. Succeeds if there is no such snapshot, and works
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

    /// Pushes a snapshot's files to a registry as the image `target`. `snapshot` is a handle from
    /// [`Self::snapshot`]. The caller must keep the snapshot until this returns, and deletes it afterwards.
    ///
    /// The original machine is not used, so it may be stopped or destroyed during the push.
    async fn commit(&self, _snapshot: &str, _target: &Image) -> Result<()> {
        Err(BackendError::unsupported("commit a sandbox to an image"))
    }
}

/// What every backend is told when it is set up.
#[derive(Clone, Debug)]
pub struct Context {
    /// The operator's name for this backend. Two backends never list each other's machines.
    pub name: String,
    pub deployment: DeploymentId,
    pub data_dir: PathBuf,
}

#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    /// Only the gateway process that made a machine, or its successor on the same data folder, can reach it.
    pub bound_to_node: bool,
    pub pause: Option<Keeps>,
    pub halt: Option<Keeps>,
    pub snapshot: Option<Keeps>,
    pub commit: bool,
    /// The limit on disk is set when the agent is configured, so a pool's machine can take any.
    pub limits_disk_through_agent: bool,
    /// What sandboxes here must do without, each with its remedy. Logged at start-up.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub sandbox: SandboxId,
    /// The name of the caller's key, if keys are on. An image pulled with its credentials is for it alone.
    pub owner: Option<String>,
    pub source: Source,
    pub spec: Spec,
    /// After this long the gateway gives up, so a machine whose agent nobody has configured may end itself.
    pub startup_timeout: Duration,
}

#[derive(Clone, Debug)]
pub enum Source {
    Image(Image),
    /// A handle from [`Backend::snapshot`].
    Snapshot(String),
}

#[derive(Clone, Debug, Default)]
pub struct Created {
    /// Whatever the backend needs beyond the sandbox's id to find the machine. It is stored.
    pub handle: Option<String>,
    /// The machine's size, if it turned out not to be what `allocate` said.
    pub resources: Option<Resources>,
    /// What this sandbox must do without, for its status.
    pub limitations: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub sandbox: SandboxId,
    /// From [`Created`]; missing if `create` did not finish.
    pub handle: Option<String>,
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
        /// The backend's own words.
        detail: String,
        at: Option<Timestamp>,
    },
    Gone,
}

/// Why an agent exited with [`sandgate_link::calls::exit_status::MACHINE_OUT_OF_MEMORY`].
pub(crate) const MACHINE_OUT_OF_MEMORY: &str =
    "the machine ran out of memory, and the kernel killed one of this sandbox's processes";

/// Where slow work says what it is waiting for, such as `pulling layer 2 of 5`. The last message
/// explains a start that times out.
pub type Progress = watch::Sender<String>;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub type Connection = Box<dyn Stream>;
