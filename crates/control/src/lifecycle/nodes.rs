//! Stops the cost, and frees the places, of sandboxes that no gateway can reach any more.
//!
//! A node is a data folder with local sandboxes. Its gateways send heartbeats, and any other gateway ends
//! its sandboxes when those stop. If the node comes back, its sweep removes their machines.

use std::{sync::Arc, time::Duration};

use derive_new::new;
use jiff::Timestamp;
use sandgate_model::{
    EndReason, Sandbox,
    lifecycle::{Event, LEASE, Report},
};
use sandgate_store::Store;

use super::{database_monitor::DatabaseMonitor, records::Records};
use crate::{Result, backends::Backends, now, settings::Settings};

const HEARTBEAT_LASTS: Duration = Duration::from_secs(45);

#[derive(new)]
pub(crate) struct NodeMonitor {
    store: Store,
    backends: Arc<Backends>,
    records: Arc<Records>,
    database: Arc<DatabaseMonitor>,
    settings: Arc<Settings>,
}

impl NodeMonitor {
    pub(crate) async fn send_heartbeat(self: Arc<Self>) -> Result<()> {
        self.put_heartbeat(HEARTBEAT_LASTS).await
    }

    pub(crate) async fn put_heartbeat(&self, lasts: Duration) -> Result<()> {
        let Some(node) = &self.backends.node else { return Ok(()) };
        Ok(self.store.put_heartbeat(node, now(), now() + lasts).await?)
    }

    /// Handles the sandboxes of lost nodes, and the starts and removals that no gateway has taken over.
    pub(crate) async fn write_off_unreachable(self: Arc<Self>) -> Result<()> {
        // After an outage or a restart of all gateways, the others get as long to come back.
        if self.database.steady_for() < HEARTBEAT_LASTS {
            return Ok(());
        }
        for node in self.store.lost_nodes(now()).await? {
            let active = self.store.active_on(&node.name).await?;
            tracing::warn!(node = node.name, sandboxes = active.len(), "a node is lost");
            self.write_off(active, node.seen_at).await?;
            self.store.forget_node(&node).await?;
        }
        self.write_off(self.store.overdue(now() - LEASE, false).await?, now()).await
    }

    async fn write_off(&self, sandboxes: Vec<Sandbox>, since: Timestamp) -> Result<()> {
        for sandbox in sandboxes.iter().filter(|it| self.backends.of(it).is_err()) {
            let unreachable = Event::about(sandbox, Report::Unreachable { since });
            self.records.apply(&sandbox.id, unreachable).await?;
        }
        Ok(())
    }

    /// Ends running sandboxes whose backend no gateway has any more. Their agents end them at their lifetime
    /// at the latest, so that is when their cost stops.
    pub(crate) async fn end_neglected(self: Arc<Self>) -> Result<()> {
        let overdue = self.store.overdue(now() - 3 * LEASE, true).await?;
        for sandbox in overdue.iter().filter(|it| self.backends.of(it).is_err()) {
            let (id, placement) = (&sandbox.id, &sandbox.placement);
            tracing::warn!(sandbox = %id, backend = placement.backend, node = placement.node, "no gateway looks after it");
            let at = sandbox.state_since + sandbox.lifetime_left(sandbox.state_since);
            if at + self.settings.grace_s.0 < now() {
                let detail = Some("no gateway had its backend any more".into());
                let ended = Report::Ended { reason: EndReason::Lifetime, detail, at };
                self.records.apply(id, Event::about(sandbox, ended)).await?;
            }
        }
        Ok(())
    }
}
