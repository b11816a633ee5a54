//! Keeps the sandboxes' NetworkPolicies in place, and refuses the starts that they would not protect.
//!
//! Every sandbox needs the policies to exist. A sandbox with `network: false` also needs a check to
//! have shown that the cluster enforces them.

mod enforcement;
mod policy;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use self::enforcement::{ABANDONED_AFTER, EnforcementCheck};
pub(super) use self::policy::Egress;
use super::KubernetesConfig;
use crate::{BackendError, Context, ErrorKind, Progress, error::Result};

/// How often the policies are compared with the cluster's while they are in place.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);
const SYNC_RETRY_DELAY: Duration = Duration::from_secs(2);
/// An API server that has just restarted briefly refuses every request. A refusal therefore counts
/// only when this long has passed since any other outcome.
const REFUSAL_GRACE: Duration = Duration::from_secs(5);
/// A check that did not show enforcement is repeated after a delay that doubles up to the maximum.
const CHECK_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_CHECK_RETRY_DELAY: Duration = Duration::from_secs(600);

const SWITCHED_OFF: &str = "`network_policy` is false, so the gateway does not keep sandboxes from \
    the cluster's network or the cloud's metadata service, and `network: false` is refused";
const POLICY_MISSING: &str = "no sandbox can start, because the gateway cannot put their \
    NetworkPolicies in place. Its log and `sandgate doctor` print the policies to apply";
const NOT_ENFORCED: &str = "the cluster does not enforce NetworkPolicy, so `network: false` is \
    refused. The default policy has no effect either: sandboxes can reach pods, Services, nodes and \
    the cloud's metadata service. Use a network plugin that enforces NetworkPolicy";

#[derive(Clone, Copy, PartialEq)]
enum PolicyState {
    /// Not read yet, or the last attempt failed for a reason that may pass.
    Unknown,
    InPlace,
    Refused,
}

#[derive(Clone, PartialEq)]
enum Enforcement {
    Pending,
    Enforced,
    /// The policies have no effect, or the check failed. The text says which.
    NotShown(String),
}

pub(super) struct NetworkGuard {
    shared: Arc<Shared>,
    task: OnceLock<AbortOnDropHandle<()>>,
}

struct Shared {
    config: Arc<KubernetesConfig>,
    context: Context,
    api: Api<NetworkPolicy>,
    policies: Vec<NetworkPolicy>,
    state: watch::Sender<PolicyState>,
    last_not_refused: Mutex<Option<Instant>>,
    enforcement: watch::Sender<Enforcement>,
}

impl NetworkGuard {
    pub(super) fn new(client: &Client, config: Arc<KubernetesConfig>, context: Context) -> Self {
        let shared = Shared {
            api: Api::default_namespaced(client.clone()),
            policies: policy::policies(&context.name, client.default_namespace(), &config.egress),
            state: watch::Sender::new(PolicyState::Unknown),
            last_not_refused: Mutex::default(),
            enforcement: watch::Sender::new(Enforcement::Pending),
            config,
            context,
        };
        Self { shared: Arc::new(shared), task: OnceLock::new() }
    }

    fn is_off(&self) -> bool {
        self.shared.config.network_policy_is_off()
    }

    /// Starts maintaining the policies and checking their enforcement. Safe to repeat.
    pub(super) fn start(&self) {
        if self.is_off() {
            return;
        }
        self.task.get_or_init(|| {
            let shared = self.shared.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::join!(shared.keep_policies(), shared.check_until_enforced(), shared.sweep());
            }))
        });
    }

    /// Applies the policies and checks their enforcement once. `limitation` then gives the result.
    pub(super) async fn check(&self) -> Result<()> {
        if !self.is_off() {
            self.shared.sync().await?;
            self.shared.check_enforcement().await;
        }
        Ok(())
    }

    pub(super) fn limitation(&self) -> Option<String> {
        if self.is_off() { Some(SWITCHED_OFF.into()) } else { self.refusal(false) }
    }

    /// Why a sandbox with this `network` setting cannot start, as far as is known now.
    pub(super) fn refusal(&self, network: bool) -> Option<String> {
        if *self.shared.state.borrow() == PolicyState::Refused {
            return Some(POLICY_MISSING.into());
        }
        match &*self.shared.enforcement.borrow() {
            Enforcement::NotShown(reason) if !network => Some(reason.clone()),
            _ => None,
        }
    }

    /// Returns once the policies are in place. Makes no request if they were at the last look.
    pub(super) async fn require_policies(&self) -> Result<()> {
        if self.is_off() || *self.shared.state.borrow() == PolicyState::InPlace {
            return Ok(());
        }
        self.shared.sync().await.map_err(|error| match error.kind {
            ErrorKind::Permanent => BackendError::permanent(POLICY_MISSING),
            _ => error,
        })
    }

    /// Returns once a pod with this `network` setting may be created.
    pub(super) async fn admit(&self, network: bool, progress: &Progress) -> Result<()> {
        self.require_policies().await?;
        if let Some(reason) = self.refusal(network) {
            return Err(BackendError::permanent(reason));
        }
        if network || self.is_off() {
            return Ok(());
        }
        self.start();
        progress.send_replace("checking that the cluster enforces NetworkPolicy".into());
        let mut results = self.shared.enforcement.subscribe();
        results
            .wait_for(|it| *it != Enforcement::Pending)
            .await
            .map_err(BackendError::retryable)?;
        // This start was routed here before the result was known. A retryable error lets it move to
        // another backend.
        self.refusal(network).map_or(Ok(()), |reason| Err(BackendError::retryable(reason)))
    }
}

impl Shared {
    async fn keep_policies(&self) {
        loop {
            let in_place = self.sync().await.is_ok();
            sleep(if in_place { SYNC_INTERVAL } else { SYNC_RETRY_DELAY }).await;
        }
    }

    /// Applies the policies and records the outcome. A permanent error includes their manifest.
    async fn sync(&self) -> Result<()> {
        let outcome = self.apply_policies().await;
        let is_refusal = outcome.as_ref().is_err_and(|it| it.kind == ErrorKind::Permanent);
        let mut last_not_refused = self.last_not_refused.lock();
        if !is_refusal {
            *last_not_refused = Some(Instant::now());
        }
        let Err(error) = outcome else {
            if self.state.send_replace(PolicyState::InPlace) == PolicyState::Refused {
                tracing::info!(backend = self.context.name, "the NetworkPolicies are in place");
            }
            return Ok(());
        };
        if last_not_refused.is_some_and(|at| !is_refusal || at.elapsed() < REFUSAL_GRACE) {
            self.state.send_replace(PolicyState::Unknown);
            return Err(BackendError::retryable(error));
        }
        let manifest = json!({"apiVersion": "v1", "kind": "List", "items": self.policies});
        let message = format!(
            "no sandbox can start until their NetworkPolicies are in place. {error}. Let the gateway \
             get, create and update networkpolicies, or let it get them and pass the next line to \
             `kubectl apply -f -`. To run sandboxes without them, set `network_policy = false`.\n\
             {manifest}"
        );
        if self.state.send_replace(PolicyState::Refused) != PolicyState::Refused {
            tracing::error!(backend = self.context.name, "{message}");
        }
        Err(BackendError::permanent(message))
    }

    async fn apply_policies(&self) -> Result<()> {
        for wanted in &self.policies {
            match policy::apply(&self.api, wanted).await {
                // Another start or replica may have written the policy at the same moment.
                Err(error) if error.kind == ErrorKind::Retryable => {
                    policy::apply(&self.api, wanted).await?
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    async fn check_until_enforced(&self) {
        let mut delay = CHECK_RETRY_DELAY;
        loop {
            self.await_policies().await;
            if self.check_enforcement().await {
                return;
            }
            sleep(delay).await;
            delay = (delay * 2).min(MAX_CHECK_RETRY_DELAY);
        }
    }

    async fn await_policies(&self) {
        // The wait cannot fail, because `self` holds the sender.
        self.state.subscribe().wait_for(|it| *it == PolicyState::InPlace).await.ok();
    }

    /// Runs the check, records its result and returns whether it showed enforcement.
    async fn check_enforcement(&self) -> bool {
        let check = async { EnforcementCheck::new(&self.config, &self.context).await?.run().await };
        let result = match check.await {
            Ok(true) => Enforcement::Enforced,
            Ok(false) => Enforcement::NotShown(NOT_ENFORCED.into()),
            Err(error) => Enforcement::NotShown(format!(
                "`network: false` is refused until a check shows that the cluster enforces \
                 NetworkPolicy, on which the default policy also depends. The check, whose pods run \
                 `network_check_image`, failed: {error}"
            )),
        };
        if self.enforcement.send_replace(result.clone()) != result {
            let backend = &self.context.name;
            match &result {
                Enforcement::NotShown(reason) => tracing::warn!(backend, "{reason}"),
                _ => tracing::info!(backend, "the cluster enforces NetworkPolicy"),
            }
        }
        result == Enforcement::Enforced
    }

    /// Removes the pods of checks that were interrupted.
    async fn sweep(&self) {
        let pods = Api::default_namespaced(self.api.clone().into_client());
        loop {
            self.await_policies().await;
            let swept = async {
                if !enforcement::has_pods(&pods, &self.context).await? {
                    return Ok(());
                }
                let check = EnforcementCheck::new(&self.config, &self.context).await?;
                check.remove_abandoned_pods().await
            };
            if let Err(error) = swept.await {
                tracing::debug!(%error, "cannot list the pods of earlier network checks");
            }
            sleep(ABANDONED_AFTER).await;
        }
    }
}
