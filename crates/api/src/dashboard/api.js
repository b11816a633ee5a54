// Calls to /v1, and the parts of its replies that the dashboard uses.

/**
 * @typedef {{id: string, state: string, end_reason: ?string, detail: ?string, backend: string, image: string,
 *   cpus: number, memory_bytes: number, limitations: string[], key: ?string, user: ?string, experiment: ?string,
 *   labels: Record<string, string>, created_at: string, ended_at: ?string, billed_s: number, usd_per_hour: number,
 *   cost_usd: number}} Sandbox
 * @typedef {{backend?: string, experiment?: ?string, day?: string, hour?: string, sandboxes: number, cost_usd: number,
 *   idle_share: number}} Cost
 * @typedef {{backend: string, operation: string, count: number, errors: number, p50_ms: number, p95_ms: number,
 *   p99_ms: number}} Latency
 * @typedef {{name: string, period: string, limit_usd: number, spent_usd: number, reserved_usd: number,
 *   left_usd: number}} Budget
 * @typedef {{sandboxes: Record<string, number>, calls: Record<string, number>}} Failures
 * @typedef {{backend: string, from: string, billed_s: number, busy_s: number, usd_per_hour: number,
 *   cost_usd: number}} Charge
 * @typedef {{at: string, state?: string, operation?: string, outcome?: string, duration_ms?: number}} Event
 * @typedef {{sandbox: Sandbox, charges: Charge[], timeline: Event[]}} Receipt
 */

export class SignInNeeded extends Error {}

/**
 * @param {string} path
 * @param {Record<string, string>} query
 */
export async function call(path, query = {}, method = "GET") {
  const key = sessionStorage.getItem("key");
  const response = await fetch(`v1/${path}?${new URLSearchParams(query)}`, {
    method,
    headers: key ? { Authorization: `Bearer ${key}` } : {},
  });
  const body = await response.json();
  if (response.status === 401) throw new SignInNeeded(key ? body.detail : "");
  if (!response.ok) throw new Error(body.detail);
  return body;
}
