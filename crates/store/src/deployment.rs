//! The deployment id, which decides the machines that the gateways on this database may manage.
//!
//! A copy of the database lists the original's sandboxes, and lacks those that the original started later. So
//! a copy gets a deployment id of its own, until an operator says that it is the restored original.

use std::os::unix::fs::MetadataExt;

use jiff::Timestamp;
use sandgate_model::DeploymentId;

use crate::{Engine, QueryTimeout, Result, Store, StoreError, time};

#[derive(Clone, Debug)]
pub struct Deployment {
    /// Gateways label their machines with this id.
    pub id: DeploymentId,
    /// Sandboxes and snapshots created before this time belong to the original database, if this is a copy.
    pub owns_since: Timestamp,
}

impl Deployment {
    pub fn is_copy(&self) -> bool {
        self.owns_since > Timestamp::UNIX_EPOCH
    }
}

#[derive(sqlx::FromRow)]
struct DatabaseRow {
    deployment: String,
    owns_since: i64,
}

impl Store {
    pub async fn deployment(&self) -> Result<Deployment> {
        let fresh = DeploymentId::random().to_string();
        let first = sqlx::query("INSERT INTO deployment VALUES (1, $1) ON CONFLICT DO NOTHING");
        first.bind(&fresh).execute(&self.writes).with_timeout().await?;
        // Without a WHERE, SQLite takes the ON for the start of a join.
        let row: DatabaseRow = sqlx::query_as(
            "INSERT INTO databases
             SELECT $1, CASE WHEN earlier = 0 THEN id ELSE $3 END, CASE WHEN earlier = 0 THEN 0 ELSE $2 END
             FROM deployment, (SELECT COUNT(*) AS earlier FROM databases) AS known WHERE TRUE
             ON CONFLICT (identity) DO UPDATE SET identity = $1 RETURNING deployment, owns_since",
        )
        .bind(self.identity().await?)
        .bind(Timestamp::now().as_millisecond())
        .bind(&fresh)
        .fetch_one(&self.writes)
        .with_timeout()
        .await?;
        let id = serde_json::from_value(row.deployment.into())?;
        Ok(Deployment { id, owns_since: time(row.owns_since) })
    }

    /// Makes this copy take over the original database's deployment. Returns false if there was
    /// nothing to do.
    pub async fn claim_deployment(&self) -> Result<bool> {
        let own = self.deployment().await?;
        if !own.is_copy() {
            return Ok(false);
        }
        // The copy's own machines carry the id that is about to be replaced, so they would be orphaned.
        let own_machines =
            "SELECT id FROM sandboxes WHERE has_machine = 1 AND created_at >= $1 LIMIT 5";
        let own_machines = sqlx::query_scalar(own_machines).bind(own.owns_since.as_millisecond());
        let ids: Vec<String> = own_machines.fetch_all(&self.writes).with_timeout().await?;
        if !ids.is_empty() {
            return Err(StoreError::CopyHasSandboxes(ids.join(", ")));
        }
        sqlx::query(
            "UPDATE databases SET deployment = (SELECT id FROM deployment), owns_since = 0 WHERE identity = $1",
        )
        .bind(self.identity().await?)
        .execute(&self.writes)
        .with_timeout()
        .await?;
        Ok(true)
    }

    /// Identifies the physical database. The value survives restarts, URL changes and failovers,
    /// but differs in a copy.
    async fn identity(&self) -> Result<String> {
        let select = match self.engine {
            Engine::Postgres => {
                "SELECT concat_ws('/', system_identifier, oid, datname) FROM pg_control_system(), pg_database
                 WHERE datname = current_database()"
            }
            Engine::Sqlite => "SELECT file FROM pragma_database_list WHERE name = 'main'",
        };
        let answer: String =
            sqlx::query_scalar(select).fetch_one(&self.writes).with_timeout().await?;
        if self.engine == Engine::Postgres {
            return Ok(answer);
        }
        // A moved file keeps its creation time, and a copy does not. Some file systems store no
        // creation time.
        let file = std::fs::metadata(answer).map_err(sqlx::Error::Io)?;
        let birth = file.created().ok().and_then(|at| Timestamp::try_from(at).ok());
        Ok(birth.map_or_else(|| format!("inode {}", file.ino()), |at| format!("born {at}")))
    }
}
