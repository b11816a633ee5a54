// The two charts, as inline SVG.

import { dollars, html, svg } from "./elements.js";

/** The Okabe-Ito palette, which most colour-blind readers can tell apart. The last colour is for "N more". */
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999"];
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [580, 180, 64, 8, 22];

/** @typedef {{period: string, name: string, amount: number}} Spend */

/**
 * A bar for each period, stacked by name.
 * @param {string[]} periods
 * @param {Spend[]} spends
 */
export function stackedBars(periods, spends) {
  const ranked = [...Map.groupBy(spends, (spend) => spend.name)].sort(([, a], [, b]) => sum(b) - sum(a));
  const stacks = ranked.slice(0, COLOURS.length - 1);
  const rest = ranked.slice(stacks.length);
  if (rest.length > 0) stacks.push([`${rest.length} more`, rest.flatMap(([, parts]) => parts)]);

  const top = Math.max(1e-9, ...[...Map.groupBy(spends, (spend) => spend.period).values()].map(sum));
  /** @param {number} amount */
  const y = (amount) => HEIGHT - BOTTOM - (amount / top) * (HEIGHT - BOTTOM - TOP);
  const step = (WIDTH - LEFT) / periods.length;
  const chart = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
  for (const amount of [0, top / 2, top]) {
    chart.append(
      svg("line", { x1: LEFT, x2: WIDTH, y1: y(amount), y2: y(amount) }),
      svg("text", { x: LEFT - 6, y: y(amount) + 4, "text-anchor": "end" }, dollars(amount)),
    );
  }
  periods.forEach((period, index) => {
    const x = LEFT + index * step;
    let reached = 0;
    stacks.forEach(([name, parts], colour) => {
      const amount = sum(parts.filter((part) => part.period === period));
      reached += amount;
      const box = { x: x + step / 8, y: y(reached), width: step * 0.75, height: y(0) - y(amount) };
      chart.append(svg("rect", { ...box, fill: COLOURS[colour] }, svg("title", {}, `${name}: ${dollars(amount)}`)));
    });
    if (index % Math.ceil(periods.length / 8) === 0) {
      const label = period.includes("T") ? period.slice(11, 16) : period.slice(5);
      chart.append(svg("text", { x: x + step / 2, y: HEIGHT - 6, "text-anchor": "middle" }, label));
    }
  });
  const keys = stacks.map(([name, parts], colour) => key(COLOURS[colour], `${name} ${dollars(sum(parts))}`));
  return html("div", {}, chart, html("div", { class: "legend" }, ...keys));
}

/**
 * p50, p95 and p99 as bars on one logarithmic scale, from 0.1 ms to 10 minutes.
 * @param {import("./api.js").Latency} row
 */
export function percentileBars({ p50_ms, p95_ms, p99_ms }) {
  const bars = [
    [p99_ms, 0.2],
    [p95_ms, 0.35],
    [p50_ms, 1],
  ].map(([ms, opacity]) => {
    const share = Math.min(1, Math.max(0.01, Math.log(ms / 0.1) / Math.log(600_000 / 0.1)));
    return svg("rect", { width: `${100 * share}%`, height: 14, rx: 2, fill: COLOURS[0], opacity });
  });
  return svg("svg", { class: "range", role: "img" }, ...bars);
}

/** @param {Spend[]} spends */
function sum(spends) {
  return spends.reduce((total, spend) => total + spend.amount, 0);
}

/**
 * @param {string} colour
 * @param {string} text
 */
function key(colour, text) {
  const swatch = html("i", {});
  swatch.style.background = colour;
  return html("span", {}, swatch, text);
}
