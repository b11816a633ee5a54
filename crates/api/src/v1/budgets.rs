//! Limits on spending.

use axum::{extract::State, http::StatusCode};
use sandgate_model::{Budget, BudgetPeriod, Money, Standing};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    App,
    auth::Authorized,
    error::{Problem, Result},
    extract::{Json, Path},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct BudgetPath {
    #[param(example = "demo")]
    name: String,
}

/// A budget covers the sandboxes that match each of `key`, `user` and `experiment` that is set.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"limit_usd": 200, "period": "month", "experiment": "demo"}))]
pub(super) struct SetBudget {
    limit_usd: Money,
    /// `total` if left out.
    period: Option<BudgetPeriod>,
    /// A key's name.
    key: Option<String>,
    /// Callers choose their own `user` and `experiment`, so a caller can avoid a budget based on them.
    user: Option<String>,
    experiment: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Budget)]
pub(super) struct BudgetView {
    name: String,
    limit_usd: Money,
    period: BudgetPeriod,
    key: Option<String>,
    user: Option<String>,
    experiment: Option<String>,
    /// The amount spent in the current period.
    spent_usd: Money,
    /// What the budget's sandboxes will still cost if they run until their idle timeouts.
    reserved_usd: Money,
    /// What is neither spent nor reserved.
    left_usd: Money,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Budgets {
    budgets: Vec<BudgetView>,
}

/// List budgets
///
/// Shows what is spent, reserved and left under each budget. A non-admin key sees only the budgets
/// set for that key.
#[utoipa::path(
    get, path = "/v1/budgets", tag = "Budgets", operation_id = "list_budgets",
    responses((status = OK, description = "By name", body = Budgets), Problem),
)]
pub(super) async fn list(
    State(app): State<App>,
    Authorized(caller): Authorized,
) -> Result<Json<Budgets>> {
    let budgets = app.control.budgets.list(&caller).await?;
    Ok(Json(Budgets { budgets: budgets.into_iter().map(Into::into).collect() }))
}

/// Set a budget
///
/// Creates or replaces a budget, and needs an admin key. Earlier spending in the period counts. A
/// start that would exceed the budget fails with `budget_exceeded`. Once the budget is spent, its
/// running sandboxes are stopped.
#[utoipa::path(
    put, path = "/v1/budgets/{name}", tag = "Budgets", operation_id = "set_budget", params(BudgetPath),
    request_body = SetBudget, responses((status = OK, description = "The saved budget", body = BudgetView), Problem),
)]
pub(super) async fn put(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(BudgetPath { name }): Path<BudgetPath>,
    Json(SetBudget { limit_usd, period, key, user, experiment }): Json<SetBudget>,
) -> Result<Json<BudgetView>> {
    let budget = Budget {
        name,
        limit: limit_usd,
        period: period.unwrap_or_default(),
        key,
        user,
        experiment,
    };
    Ok(Json(app.control.budgets.put(&caller, budget).await?.into()))
}

/// Get a budget
///
/// Shows what is spent, reserved and left.
#[utoipa::path(
    get, path = "/v1/budgets/{name}", tag = "Budgets", operation_id = "get_budget", params(BudgetPath),
    responses((status = OK, description = "The budget", body = BudgetView), Problem),
)]
pub(super) async fn get(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(BudgetPath { name }): Path<BudgetPath>,
) -> Result<Json<BudgetView>> {
    Ok(Json(app.control.budgets.get(&caller, &name).await?.into()))
}

/// Delete a budget
///
/// Needs an admin key. The record of what was spent stays.
#[utoipa::path(
    delete, path = "/v1/budgets/{name}", tag = "Budgets", operation_id = "delete_budget", params(BudgetPath),
    responses((status = NO_CONTENT, description = "Removed"), Problem),
)]
pub(super) async fn delete(
    State(app): State<App>,
    Authorized(caller): Authorized,
    Path(BudgetPath { name }): Path<BudgetPath>,
) -> Result<StatusCode> {
    app.control.budgets.delete(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl From<Standing> for BudgetView {
    fn from(standing: Standing) -> Self {
        let (left_usd, spent_usd, reserved_usd) =
            (standing.left(), standing.spent, standing.reserved);
        let Budget { name, limit, period, key, user, experiment } = standing.budget;
        Self {
            name,
            limit_usd: limit,
            period,
            key,
            user,
            experiment,
            spent_usd,
            reserved_usd,
            left_usd,
        }
    }
}
