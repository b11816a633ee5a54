//! Checks at start-up that the cluster has nodes on which the embedded sandbox agent can run.

use k8s_openapi::api::core::v1::{Node, PodTemplateSpec};
use kube::{Api, Client, ResourceExt, api::ListParams};
use sandgate_model::architecture;

use super::config::KubernetesConfig;
use crate::{BackendError, error::Result};

pub(super) const LABEL: &str = "kubernetes.io/arch";

/// The architecture that the template's `nodeSelector` asks for.
pub(super) fn selected(template: &PodTemplateSpec) -> Option<&str> {
    template.spec.as_ref()?.node_selector.as_ref()?.get(LABEL).map(String::as_str)
}

/// Fails if no sandbox could start, because the nodes' architecture is not the gateway's.
pub(super) async fn check(client: &Client, config: &KubernetesConfig) -> Result<()> {
    let own = architecture();
    match selected(&config.base_template()) {
        Some(other) if other != own && config.agent_image.is_none() => {
            return Err(BackendError::permanent(format_args!(
                "this gateway is built for {own} and its template selects {other} nodes. \
                 Set `agent_image` to an image of sandgate for {other}"
            )));
        }
        Some(_) => return Ok(()),
        None => {}
    }
    let Some(other) = foreign_architecture(client).await else { return Ok(()) };
    let problem = format!(
        "this gateway is built for {own}, and the cluster has no such node. To use its {other} \
         nodes, set `template.spec.nodeSelector.\"{LABEL}\" = \"{other}\"`, and set `agent_image` \
         to an image of sandgate for {other}"
    );
    if config.autoscaled {
        tracing::warn!("{problem}");
        return Ok(());
    }
    Err(BackendError::permanent(problem))
}

/// Some node's architecture, if no node has the gateway's. Returns `None` also if the gateway may
/// not list nodes, which is not a right that it needs.
async fn foreign_architecture(client: &Client) -> Option<String> {
    let nodes = Api::<Node>::all(client.clone());
    let first = async |selector: &str| {
        let params = ListParams::default().labels(selector).limit(1);
        nodes.list_metadata(&params).await.ok().map(|list| list.items.into_iter().next())
    };
    if first(&format!("{LABEL}={}", architecture())).await?.is_some() {
        return None;
    }
    first(LABEL).await??.labels().get(LABEL).cloned()
}
