//! Finding sandboxes, newest first.

use std::{fmt, str::FromStr};

use sandgate_model::{Sandbox, SandboxId, State, Tags};
use sqlx::{Any, Arguments, AssertSqlSafe, Encode, Type, any::AnyArguments};

use crate::{
    QueryTimeout, Result, Store,
    sandboxes::{COLUMNS, parse_rows},
};

/// Every part that is set must match.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub owner: Option<String>,
    pub ids: Option<Vec<SandboxId>>,
    /// Any of these; empty allows all.
    pub states: Vec<State>,
    pub backend: Option<String>,
    pub image: Option<String>,
    pub tags: Tags,
    pub created_since: Option<jiff::Timestamp>,
    /// Turns the order round.
    pub oldest_first: bool,
}

#[derive(Clone, Debug)]
pub struct Page {
    pub after: Option<Cursor>,
    pub skip: u32,
    pub limit: u32,
}

impl Page {
    pub const ALL: Self = Self { after: None, skip: 0, limit: u32::MAX };
}

#[derive(sqlx::FromRow)]
pub struct StateCount {
    pub backend: String,
    pub state: String,
    pub count: i64,
}

/// A position in a list. It stays valid when new sandboxes are added.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Cursor {
    created_at: i64,
    id: SandboxId,
}

#[derive(Debug, thiserror::Error)]
#[error("not a cursor that a list returned")]
pub struct InvalidCursor;

impl From<&Sandbox> for Cursor {
    fn from(sandbox: &Sandbox) -> Self {
        Self { created_at: sandbox.created_at.as_millisecond(), id: sandbox.id.clone() }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.created_at, self.id)
    }
}

impl TryFrom<String> for Cursor {
    type Error = InvalidCursor;

    fn try_from(text: String) -> std::result::Result<Self, InvalidCursor> {
        let (created_at, id) = text.split_once('_').ok_or(InvalidCursor)?;
        Ok(Self {
            created_at: created_at.parse().map_err(|_| InvalidCursor)?,
            id: SandboxId::from_str(id).map_err(|_| InvalidCursor)?,
        })
    }
}

impl Store {
    pub async fn sandboxes(&self, filter: &Filter, page: &Page) -> Result<Vec<Sandbox>> {
        let mut parameters = Parameters::default();
        let mut conditions = self.conditions(filter, &mut parameters)?;
        let (beyond, order) = if filter.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        if let Some(cursor) = &page.after {
            let created_at = parameters.add(cursor.created_at)?;
            let id = parameters.add(cursor.id.to_string())?;
            conditions += &format!(" AND (created_at, id) {beyond} ({created_at}, {id})");
        }
        let limit = parameters.add(i64::from(page.limit))?;
        let skip = parameters.add(i64::from(page.skip))?;
        let select = format!(
            "SELECT {COLUMNS} FROM sandboxes WHERE {conditions}
             ORDER BY created_at {order}, id {order} LIMIT {limit} OFFSET {skip}"
        );
        let rows = sqlx::query_as_with(AssertSqlSafe(select), parameters.0);
        parse_rows(rows.fetch_all(&self.reads).with_timeout().await?)
    }

    pub async fn count_sandboxes(&self, filter: &Filter) -> Result<u64> {
        let mut parameters = Parameters::default();
        let conditions = self.conditions(filter, &mut parameters)?;
        let select = format!("SELECT COUNT(*) FROM sandboxes WHERE {conditions}");
        let count: i64 = sqlx::query_scalar_with(AssertSqlSafe(select), parameters.0)
            .fetch_one(&self.reads)
            .with_timeout()
            .await?;
        Ok(count.unsigned_abs())
    }

    /// How many sandboxes have not ended, by backend and state.
    pub async fn live_sandboxes(&self) -> Result<Vec<StateCount>> {
        let counts = sqlx::query_as(
            "SELECT backend, state, COUNT(*) AS count FROM sandboxes
             WHERE state IN ('queued', 'starting', 'running', 'paused') GROUP BY backend, state",
        );
        Ok(counts.fetch_all(&self.reads).with_timeout().await?)
    }

    fn conditions(&self, filter: &Filter, parameters: &mut Parameters) -> Result<String> {
        let mut conditions = vec!["TRUE".to_owned()];
        let columns = [
            ("owner", &filter.owner),
            ("backend", &filter.backend),
            ("image", &filter.image),
            ("user_name", &filter.tags.user),
            ("experiment", &filter.tags.experiment),
            ("namespace", &filter.tags.namespace),
        ];
        for (column, wanted) in columns {
            if let Some(wanted) = wanted {
                conditions.push(format!("{column} = {}", parameters.add(wanted.clone())?));
            }
        }
        // Pooled sandboxes are hidden unless the filter asks for the pool's owner.
        if filter.owner.is_none() {
            conditions.push("pool IS NULL".to_owned());
        }
        if !filter.states.is_empty() {
            let states: Vec<_> = filter.states.iter().map(|state| format!("'{state}'")).collect();
            conditions.push(format!("state IN ({})", states.join(", ")));
        }
        if let Some(since) = filter.created_since {
            conditions.push(format!("created_at >= {}", parameters.add(since.as_millisecond())?));
        }
        if let Some(ids) = &filter.ids {
            let ids = self.json_strings(&parameters.add(serde_json::to_string(ids)?)?);
            conditions.push(format!("id IN (SELECT value FROM {ids})"));
        }
        for (name, value) in &filter.tags.labels {
            let (name, value) = (parameters.add(name.clone())?, parameters.add(value.clone())?);
            conditions.push(format!(
                "EXISTS (SELECT 1 FROM labels WHERE sandbox_id = id AND name = {name} AND value = {value})"
            ));
        }
        Ok(conditions.join(" AND "))
    }
}

/// Binds the values of a query that is put together at run time. sqlx's own builder writes `?` for
/// them, which Postgres does not take.
#[derive(Default)]
pub(crate) struct Parameters(pub(crate) AnyArguments);

impl Parameters {
    /// Returns the placeholder.
    pub(crate) fn add<'q>(&mut self, value: impl Encode<'q, Any> + Type<Any>) -> Result<String> {
        self.0.add(value).map_err(sqlx::Error::Encode)?;
        Ok(format!("${}", self.0.len()))
    }
}
