// The front page.

import { call } from "./api.js";
import { percentileBars, stackedBars } from "./charts.js";
import { card, dollars, duration, figures, html, moment, state, table, wideCard } from "./elements.js";

/** @import {Budget, Cost, Failures, Latency, Sandbox} from "./api.js" */

const SHOWN = 15;
const HOUR_MS = 3_600_000;

/** @param {number} days */
export async function overview(days) {
  const unit = days === 1 ? "hour" : "day";
  const starts = periodStarts(days === 1 ? 24 : days, days === 1 ? HOUR_MS : 24 * HOUR_MS);
  const periods = starts.map((start) => (unit === "day" ? start.slice(0, 10) : start));
  const from = starts[0];
  /**
   * @type {[{sandboxes: Sandbox[], next_cursor?: string}, {sandboxes: Sandbox[]}, {rows: Cost[]}, {rows: Latency[]},
   *   Failures, {budgets: Budget[]}]}
   */
  const [live, ended, cost, latency, failures, { budgets }] = await Promise.all([
    call("sandboxes", { state: "queued,starting,running,paused", limit: "1000" }),
    call("sandboxes", { state: "stopped,failed", limit: String(SHOWN) }),
    call("usage/cost", { from, group_by: `${unit},backend,experiment` }),
    call("usage/latency", { from, group_by: "backend,operation" }),
    call("usage/failures", { from }),
    call("budgets"),
  ]);
  if (live.sandboxes.length + ended.sandboxes.length === 0) return [firstSteps(), budgetsCard(budgets)];

  /** @param {"backend" | "experiment"} by */
  const spendBy = (by) => {
    const spends = cost.rows.map((row) => ({ period: row[unit] ?? "", name: row[by] ?? "none", amount: row.cost_usd }));
    return card(`Spend by ${by}, per ${unit} (UTC)`, stackedBars(periods, spends));
  };
  const liveCount = `${live.sandboxes.length}${live.next_cursor ? "+" : ""}`;
  const partly = live.sandboxes.length > SHOWN ? `: the newest ${SHOWN} of ${liveCount}` : "";
  return [
    headline(liveCount, cost.rows, latency.rows),
    spendBy("backend"),
    spendBy("experiment"),
    wideCard(`Live sandboxes${partly}`, sandboxTable(live.sandboxes.slice(0, SHOWN))),
    budgetsCard(budgets),
    failuresCard(failures),
    latencyCard(latency.rows),
    wideCard("Ended lately", sandboxTable(ended.sandboxes)),
    experimentsCard(cost.rows),
  ];
}

/**
 * @param {number} count
 * @param {number} lengthMs
 */
function periodStarts(count, lengthMs) {
  const first = Math.floor(Date.now() / lengthMs) - count + 1;
  return Array.from({ length: count }, (_, index) =>
    new Date((first + index) * lengthMs).toISOString().replace(".000", ""),
  );
}

function firstSteps() {
  const key = sessionStorage.getItem("key") ? ' -H "Authorization: Bearer $KEY"' : "";
  const command = `curl ${location.origin}/v1/sandboxes${key} -d '{"image": "host"}'`;
  const text = "Start one on this machine, or point the rl-rock or e2b SDK at this address.";
  return wideCard("No sandboxes yet", html("p", {}, text), html("pre", {}, command));
}

/**
 * @param {string} liveCount
 * @param {Cost[]} costs
 * @param {Latency[]} latencies
 */
function headline(liveCount, costs, latencies) {
  const spent = costs.reduce((total, row) => total + row.cost_usd, 0);
  const idle = costs.reduce((total, row) => total + row.cost_usd * row.idle_share, 0);
  return figures([
    ["Live sandboxes", liveCount],
    ["Spent", dollars(spent)],
    ["Spent idle", `${Math.round((100 * idle) / (spent || 1))}%`],
    ["Calls", latencies.reduce((total, row) => total + row.count, 0).toLocaleString()],
    ["Failed calls", latencies.reduce((total, row) => total + row.errors, 0).toLocaleString()],
  ]);
}

/** @param {Sandbox[]} sandboxes */
function sandboxTable(sandboxes) {
  const rows = sandboxes.map((sandbox) => [
    html("a", { href: `#/sandboxes/${sandbox.id}` }, html("code", {}, sandbox.id.slice(0, 12))),
    state(sandbox),
    sandbox.backend,
    sandbox.image,
    sandbox.experiment ?? "",
    moment(sandbox.created_at),
    duration(sandbox.billed_s * 1000),
    dollars(sandbox.cost_usd),
  ]);
  return table(["Sandbox", "State", "Backend", "Image", "Experiment", "Created", "Billed", "Cost"], rows, "None.");
}

/** @param {Cost[]} costs */
function experimentsCard(costs) {
  /** @type {Map<string, number>} */
  const totals = new Map();
  for (const { experiment, cost_usd } of costs) {
    totals.set(experiment ?? "none", (totals.get(experiment ?? "none") ?? 0) + cost_usd);
  }
  const rows = [...totals].sort(([, a], [, b]) => b - a).map(([name, total]) => [name, dollars(total)]);
  return wideCard("Cost of each experiment", table(["Experiment", "Cost"], rows, "None in this period."));
}

/** @param {Budget[]} budgets */
function budgetsCard(budgets) {
  const rows = budgets.map(({ name, period, limit_usd, spent_usd, reserved_usd, left_usd }) => [
    name,
    html("meter", { max: limit_usd, value: spent_usd, high: limit_usd * 0.8, optimum: 0 }),
    period === "total" ? dollars(limit_usd) : `${dollars(limit_usd)} a ${period}`,
    ...[spent_usd, reserved_usd, left_usd].map(dollars),
  ]);
  const whenEmpty = "None. Set one with: sandgate budgets set NAME --limit 200 --experiment NAME";
  return card("Budgets", table(["Budget", "", "Limit", "Spent", "Reserved", "Left"], rows, whenEmpty));
}

/** @param {Failures} failures */
function failuresCard({ sandboxes, calls }) {
  const rows = Object.keys({ ...sandboxes, ...calls }).map((cause) => [
    cause.replaceAll("_", " "),
    ...[sandboxes, calls].map((counts) => (counts[cause] ?? 0).toLocaleString()),
  ]);
  return card("Failures by cause", table(["Cause", "Sandboxes", "Calls"], rows, "None."));
}

/** @param {Latency[]} latencies */
function latencyCard(latencies) {
  const rows = latencies.map((row) => [
    row.backend,
    row.operation,
    percentileBars(row),
    ...[row.p50_ms, row.p95_ms, row.p99_ms].map(duration),
    ...[row.count, row.errors].map((count) => count.toLocaleString()),
  ]);
  const headings = ["Backend", "Operation", "p50, p95, p99 (log scale)", "p50", "p95", "p99", "Calls", "Failed"];
  return wideCard("Latency", table(headings, rows, "No calls in this period."));
}
