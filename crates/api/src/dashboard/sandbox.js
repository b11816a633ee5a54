// One sandbox's page.

import { call } from "./api.js";
import { card, dollars, duration, html, moment, state, table, wideCard } from "./elements.js";

/**
 * @param {string} id
 * @param {(work: Promise<unknown>) => void} act Shows the page again once the work is done.
 */
export async function sandboxPage(id, act) {
  const path = `sandboxes/${encodeURIComponent(id)}`;
  /** @type {import("./api.js").Receipt} */
  const { sandbox, charges, timeline } = await call(`${path}/receipt`);

  const stop = html("button", { class: "danger", type: "button" }, "Stop");
  stop.onclick = () => confirm("Stop this sandbox and remove its files?") && act(call(path, {}, "DELETE"));
  /** @type {[string, Node | string | null][]} */
  const facts = [
    ["State", state(sandbox)],
    ["Detail", sandbox.detail],
    ["Backend", sandbox.backend],
    ["Image", sandbox.image],
    ["Size", `${sandbox.cpus} vCPU, ${sandbox.memory_bytes / 2 ** 30} GiB`],
    ["Key", sandbox.key],
    ["User", sandbox.user],
    ["Experiment", sandbox.experiment],
    [
      "Labels",
      Object.entries(sandbox.labels)
        .map((label) => label.join("="))
        .join(", "),
    ],
    ["Limitations", sandbox.limitations.join(" ")],
    ["Created", moment(sandbox.created_at)],
  ];
  const factRows = facts.flatMap(([name, value]) =>
    value ? [html("tr", {}, html("th", {}, name), html("td", {}, value))] : [],
  );
  const chargeRows = charges.map((charge) => [
    moment(charge.from),
    charge.backend,
    ...[charge.billed_s, charge.busy_s].map((seconds) => duration(seconds * 1000)),
    ...[charge.usd_per_hour, charge.cost_usd].map(dollars),
  ]);
  const eventRows = timeline
    .toReversed()
    .map((event) => [
      moment(event.at),
      event.operation ?? html("strong", {}, event.state ?? ""),
      html("span", { class: event.outcome === "ok" ? "" : "failed" }, event.outcome ?? ""),
      event.duration_ms === undefined ? "" : duration(event.duration_ms),
    ]);
  return [
    card(`Sandbox ${sandbox.id}`, html("table", {}, ...factRows), sandbox.ended_at ? "" : html("p", {}, stop)),
    card(
      `Receipt: ${dollars(sandbox.cost_usd)}`,
      table(["From", "Backend", "Billed", "Busy", "An hour", "Cost"], chargeRows, "Nothing was billed."),
    ),
    wideCard("Timeline", table(["Time", "Event", "Outcome", "Took"], eventRows, "Nothing yet.")),
  ];
}
