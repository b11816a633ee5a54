//! Why a call was not carried out. Each message is fit for the caller.

use sandgate_backends::BackendError;
use sandgate_link::{LinkError, Refusal};
use sandgate_model::{EndReason, InvalidTag, Sandbox, SandboxId, State};
use sandgate_store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Begins with the name of the field at fault.
    #[error("{0}")]
    Invalid(String),
    #[error(
        "this gateway needs a key: make one with `sandgate keys create NAME`, and send it as `Authorization: Bearer KEY`"
    )]
    KeyMissing,
    #[error("the key is unknown or revoked")]
    KeyUnknown,
    #[error("this needs an admin key")]
    AdminOnly,
    /// Also the answer for something that belongs to another key.
    #[error("{kind} {name} not found")]
    NotFound { kind: &'static str, name: String },
    #[error("{0}")]
    Conflict(String),
    /// The sandbox's state does not allow the call.
    #[error("sandbox {id} {}", describe(*state, *reason, detail.as_deref()))]
    WrongState { id: SandboxId, state: State, reason: Option<EndReason>, detail: Option<String> },
    #[error("this belongs to {0}, so only a gateway that has it can serve the call")]
    Elsewhere(String),
    #[error(
        "this gateway runs on a copy of the database, and this belongs to the original; only if the original is gone for good, run `sandgate database claim` and restart the gateway"
    )]
    Inherited,
    #[error("backend `{backend}` cannot {operation}")]
    Unsupported { backend: String, operation: &'static str },
    /// Names the budget and the sums.
    #[error("{0}")]
    OverBudget(String),
    #[error("{0}")]
    QueueFull(String),
    /// Names the setting.
    #[error("{0}")]
    OverQuota(String),
    /// A step of a build failed by its own fault. Begins with the step's line or number.
    #[error("{0}")]
    BuildFailed(String),
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The call was not sent.
    #[error("the sandbox cannot be reached: {0}")]
    Unreachable(String),
    #[error("the call may or may not have taken effect, and was not repeated: {0}")]
    OutcomeUnknown(String),
    #[error("the sandbox's agent sent a reply that makes no sense: {0}")]
    BadReply(String),
    #[error("the upload broke off: {0}")]
    Upload(std::io::Error),
    #[error("the database is unavailable")]
    Store(#[source] StoreError),
    #[error("the gateway failed")]
    Task(#[from] tokio::task::JoinError),
}

impl Error {
    pub fn invalid(field: &str, cause: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("{field}: {cause}"))
    }

    pub fn not_found(kind: &'static str, name: impl ToString) -> Self {
        Self::NotFound { kind, name: name.to_string() }
    }

    pub fn wrong_state(sandbox: &Sandbox) -> Self {
        Self::WrongState {
            id: sandbox.id.clone(),
            state: sandbox.state(),
            reason: sandbox.phase.end_reason(),
            detail: sandbox.detail.clone(),
        }
    }

    /// A stable name for the cause, for programs and for the record of the call.
    pub fn code(&self) -> &'static str {
        use sandgate_backends::ErrorKind;
        use sandgate_link::RefusalKind;
        match self {
            Self::Invalid(_) => "invalid_request",
            Self::KeyMissing | Self::KeyUnknown => "unauthenticated",
            Self::AdminOnly => "admin_only",
            Self::NotFound { .. } => "not_found",
            Self::Conflict(_) => "conflict",
            Self::WrongState { reason: Some(reason), state: State::Failed, .. } => reason.into(),
            Self::WrongState { state: State::Stopped, .. } => "sandbox_stopped",
            Self::WrongState { state: State::Paused, .. } => "sandbox_paused",
            Self::WrongState { .. } => "wrong_state",
            Self::Elsewhere(_) | Self::Inherited => "other_gateway",
            Self::OverBudget(_) => "budget_exceeded",
            Self::QueueFull(_) => "queue_full",
            Self::OverQuota(_) => "quota_exceeded",
            Self::Unsupported { .. } => "unsupported",
            Self::BuildFailed(_) => "build_failed",
            Self::Backend(error) => match error.kind {
                ErrorKind::Permanent => "backend_refused",
                ErrorKind::NoCapacity => "no_capacity",
                ErrorKind::Retryable | ErrorKind::Undetermined => "backend_unavailable",
            },
            Self::Refused(refusal) => match refusal.kind {
                RefusalKind::NotFound => "not_found_in_sandbox",
                RefusalKind::AlreadyExists => "already_exists",
                RefusalKind::Invalid => "invalid_request",
                RefusalKind::PermissionDenied => "permission_denied",
                RefusalKind::DiskFull => "disk_full",
                RefusalKind::LimitReached | RefusalKind::Exhausted => "limit_reached",
                RefusalKind::MachineShortage => "machine_shortage",
                RefusalKind::Conflict => "conflict",
                RefusalKind::OutcomeUnknown => "outcome_unknown",
                RefusalKind::Internal => "agent_failed",
            },
            Self::Unreachable(_) => "sandbox_unreachable",
            Self::OutcomeUnknown(_) => "outcome_unknown",
            Self::BadReply(_) => "agent_failed",
            Self::Upload(_) => "upload_broken",
            Self::Store(_) => "database_unavailable",
            Self::Task(_) => "internal",
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::OverBudget(overrun) => Self::OverBudget(overrun.to_string()),
            other => Self::Store(other),
        }
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        match error {
            LinkError::Refused(refusal) => refusal.into(),
            LinkError::Protocol(cause) => Self::BadReply(cause),
            LinkError::Payload(cause) => Self::Upload(cause),
            LinkError::Dropped(cause) => Self::OutcomeUnknown(cause),
        }
    }
}

impl From<InvalidTag> for Error {
    fn from(invalid: InvalidTag) -> Self {
        Self::Invalid(invalid.to_string())
    }
}

fn describe(state: State, reason: Option<EndReason>, detail: Option<&str>) -> String {
    let state = match reason {
        Some(EndReason::StartFailed) => "failed to start".to_owned(),
        Some(reason) => format!("has {state} ({reason})"),
        None => format!("is {state}"),
    };
    detail.map_or_else(|| state.clone(), |detail| format!("{state}: {detail}"))
}
