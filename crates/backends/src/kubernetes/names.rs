//! The names of the containers and volumes in a sandbox's pod that several modules refer to.

/// The container that runs the sandbox agent and the workload.
pub(super) const CONTAINER: &str = "sandbox";
/// The init container that copies the image's files into a new workspace volume.
pub(super) const WORKSPACE_INIT_CONTAINER: &str = "sandgate-workspace";
pub(super) const WORKSPACE_VOLUME: &str = "workspace";
