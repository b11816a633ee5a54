//! Budgets, and what is spent and reserved under each.
//!
//! Spending is summed from the cost intervals, so it always agrees with the reports. To keep that
//! fast, each budget stores a *settled* amount: the sum of the intervals that closed before
//! `settled_until`.

use std::time::Duration;

use jiff::Timestamp;
use sandgate_model::{Budget, Money, Overrun, Sandbox, Standing};
use sqlx::{Any, AnyConnection, AssertSqlSafe, any::AnyArguments, query::QueryAs};

use crate::{
    QueryTimeout, Result, Store, StoreError,
    cost::cost_between,
    sandboxes::{COLUMNS, parse_rows},
};

/// How far `settled_until` stays behind the present. It exceeds a transaction's length and the
/// clock skew between replicas, so no interval closes in time that is already settled.
const SETTLE_AFTER: Duration = Duration::from_secs(120);
/// Whether the budget in `$1` to `$3` covers a row of `cost_intervals` or `sandboxes`.
const COVERED: &str = "($1 IS NULL OR owner = $1) AND ($2 IS NULL OR user_name = $2)
                       AND ($3 IS NULL OR experiment = $3)";

struct Account {
    budget: Budget,
    settled: Money,
    settled_until: i64,
}

/// SQL for whether a row of `budgets` covers a sandbox with this owner, user and experiment.
pub(crate) fn covers(owner: &str, user: &str, experiment: &str) -> String {
    let columns = [("owner", owner), ("user_name", user), ("experiment", experiment)];
    let matches =
        |(column, value)| format!("(budgets.{column} IS NULL OR budgets.{column} = {value})");
    columns.map(matches).join(" AND ")
}

/// Fails if any budget that covers the sandbox cannot afford it. The sandbox's row must already be written.
pub(crate) async fn check(
    connection: &mut AnyConnection,
    sandbox: &Sandbox,
    now: Timestamp,
) -> Result<()> {
    let values =
        [&sandbox.owner, &sandbox.tags.user, &sandbox.tags.experiment].map(Option::as_deref);
    let needed = sandbox.meter.rate.cost(sandbox.window(now, Duration::ZERO));
    for account in accounts(connection, &covers("$1", "$2", "$3"), &values).await? {
        let standing = account.standing(connection, now, sandbox.id.as_str()).await?;
        if !standing.admits(needed) {
            return Err(StoreError::OverBudget(Overrun { standing, needed }.into()));
        }
    }
    Ok(())
}

impl Store {
    /// Replaces the budget of that name. What was spent before it existed counts.
    pub async fn put_budget(&self, budget: &Budget, now: Timestamp) -> Result<Standing> {
        let fresh = Account { budget: budget.clone(), settled: Money::default(), settled_until: 0 };
        let account =
            self.run_slow_query(fresh.settle(&mut *self.reads.acquire().await?, now)).await?;
        sqlx::query(
            "INSERT INTO budgets VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (name) DO UPDATE SET
                 limit_nanos = $2, period = $3, owner = $4, user_name = $5, experiment = $6,
                 settled_nanos = $7, settled_until = $8",
        )
        .bind(&budget.name)
        .bind(budget.limit.nanos())
        .bind(budget.period.to_string())
        .bind(&budget.key)
        .bind(&budget.user)
        .bind(&budget.experiment)
        .bind(account.settled.nanos())
        .bind(account.settled_until)
        .execute(&self.writes).with_timeout()
        .await?;
        account.standing(&mut *self.reads.acquire().await?, now, "").with_timeout().await
    }

    /// Returns false if there is no budget of that name.
    pub async fn delete_budget(&self, name: &str) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM budgets WHERE name = $1").bind(name);
        Ok(delete.execute(&self.writes).with_timeout().await?.rows_affected() == 1)
    }

    /// Lists budgets sorted by name, optionally filtered by `name` and `key`.
    pub async fn budgets(
        &self,
        name: Option<&str>,
        key: Option<&str>,
        now: Timestamp,
    ) -> Result<Vec<Standing>> {
        let condition = "($1 IS NULL OR name = $1) AND ($2 IS NULL OR owner = $2)";
        self.standings(condition, &[name, key], now).await
    }

    /// The budgets that cover at least one sandbox that is being billed now.
    pub async fn budgets_in_use(&self, now: Timestamp) -> Result<Vec<Standing>> {
        let covers = covers("running.owner", "running.user_name", "running.experiment");
        let in_use = format!(
            "EXISTS (SELECT 1 FROM cost_intervals AS running WHERE ended_at IS NULL AND {covers})"
        );
        self.standings(&in_use, &[], now).await
    }

    /// The sandboxes that cost this budget money right now.
    pub async fn spenders(&self, budget: &Budget) -> Result<Vec<Sandbox>> {
        let select = format!(
            "SELECT {COLUMNS} FROM sandboxes WHERE state IN ('starting', 'running') AND {COVERED}"
        );
        parse_rows(bind_scope(budget, select).fetch_all(&self.reads).with_timeout().await?)
    }

    /// Adds newly closed intervals to each budget's settled amount.
    pub async fn settle_budgets(&self, now: Timestamp) -> Result<()> {
        let all = accounts(&mut *self.reads.acquire().await?, "TRUE", &[]).await?;
        for before in all {
            let after = before.settle(&mut *self.reads.acquire().await?, now).await?;
            // The update does nothing if the budget was replaced or settled meanwhile.
            sqlx::query(
                "UPDATE budgets SET settled_nanos = $2, settled_until = $3
                 WHERE name = $1 AND settled_nanos = $4 AND settled_until = $5",
            )
            .bind(&before.budget.name)
            .bind(after.settled.nanos())
            .bind(after.settled_until)
            .bind(before.settled.nanos())
            .bind(before.settled_until)
            .execute(&self.writes)
            .with_timeout()
            .await?;
        }
        Ok(())
    }

    async fn standings(
        &self,
        condition: &str,
        values: &[Option<&str>],
        now: Timestamp,
    ) -> Result<Vec<Standing>> {
        let mut connection = self.reads.acquire().await?;
        let mut standings = Vec::new();
        for account in accounts(&mut connection, condition, values).with_timeout().await? {
            standings.push(account.standing(&mut connection, now, "").with_timeout().await?);
        }
        Ok(standings)
    }
}

impl Account {
    /// What is spent and reserved under the budget, without the reservation of `excluded_sandbox`.
    async fn standing(
        self,
        connection: &mut AnyConnection,
        now: Timestamp,
        excluded_sandbox: &str,
    ) -> Result<Standing> {
        let spent = self.spent(connection, now, i64::MAX).await?;
        // A starting sandbox's idle timer has not begun, so its whole window is still reserved.
        let cost = cost_between("since", "reserved_until");
        let select = format!(
            "SELECT CAST(COALESCE(SUM({cost}), 0) AS BIGINT) FROM (
                 SELECT started_at, nanos_per_hour, reserved_until,
                        CASE WHEN state = 'starting' THEN started_at ELSE $4 END AS since
                 FROM (SELECT * FROM cost_intervals WHERE ended_at IS NULL AND {COVERED}) AS running
                 JOIN sandboxes ON id = sandbox_id WHERE id <> $5) AS windows
             WHERE since < reserved_until"
        );
        let query =
            bind_scope(&self.budget, select).bind(now.as_millisecond()).bind(excluded_sandbox);
        let (reserved,) = query.fetch_one(connection).await?;
        Ok(Standing { budget: self.budget, spent, reserved: Money::from_nanos(reserved) })
    }

    async fn settle(&self, connection: &mut AnyConnection, now: Timestamp) -> Result<Self> {
        let until = (now - SETTLE_AFTER).as_millisecond().max(self.settled_until);
        let settled = self.spent(connection, now, until - 1).await?;
        Ok(Self { budget: self.budget.clone(), settled, settled_until: until })
    }

    /// The spending in the period that contains `now`, counting intervals whose `closed_at` is at
    /// most `last`.
    async fn spent(
        &self,
        connection: &mut AnyConnection,
        now: Timestamp,
        last: i64,
    ) -> Result<Money> {
        let start = self.budget.period.start(now).as_millisecond();
        let settled = if self.settled_until > start { self.settled } else { Money::default() };
        let cost = cost_between("since", "until");
        let select = format!(
            "SELECT CAST(COALESCE(SUM({cost}), 0) AS BIGINT) FROM (
                 SELECT started_at, nanos_per_hour, COALESCE(ended_at, $4) AS until,
                        CASE WHEN started_at < $5 THEN $5 ELSE started_at END AS since
                 FROM cost_intervals WHERE closed_at BETWEEN $6 AND $7 AND {COVERED}) AS parts
             WHERE since < until"
        );
        let query = bind_scope(&self.budget, select).bind(now.as_millisecond()).bind(start);
        let query = query.bind(self.settled_until.max(start)).bind(last);
        let (recent,) = query.fetch_one(connection).await?;
        Ok(settled + Money::from_nanos(recent))
    }
}

async fn accounts(
    connection: &mut AnyConnection,
    condition: &str,
    values: &[Option<&str>],
) -> Result<Vec<Account>> {
    #[derive(sqlx::FromRow)]
    struct Row {
        name: String,
        limit_nanos: i64,
        period: String,
        owner: Option<String>,
        user_name: Option<String>,
        experiment: Option<String>,
        settled_nanos: i64,
        settled_until: i64,
    }
    let select = format!(
        "SELECT name, limit_nanos, period, owner, user_name, experiment, settled_nanos, settled_until
         FROM budgets WHERE {condition} ORDER BY name"
    );
    let mut query = sqlx::query_as(AssertSqlSafe(select));
    for value in values {
        query = query.bind(value.map(String::from));
    }
    let account = |row: Row| {
        let budget = Budget {
            name: row.name,
            limit: Money::from_nanos(row.limit_nanos),
            period: serde_json::from_value(row.period.into())?,
            key: row.owner,
            user: row.user_name,
            experiment: row.experiment,
        };
        let settled = Money::from_nanos(row.settled_nanos);
        Ok(Account { budget, settled, settled_until: row.settled_until })
    };
    query.fetch_all(connection).await?.into_iter().map(account).collect()
}

/// Binds the budget's key, user and experiment to a query that contains [`COVERED`].
fn bind_scope<T>(budget: &Budget, sql: String) -> QueryAs<'static, Any, T, AnyArguments>
where
    T: for<'row> sqlx::FromRow<'row, sqlx::any::AnyRow>,
{
    let Budget { key, user, experiment, .. } = budget.clone();
    sqlx::query_as(AssertSqlSafe(sql)).bind(key).bind(user).bind(experiment)
}
