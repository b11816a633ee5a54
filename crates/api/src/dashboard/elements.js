// Builds the page from nodes. Strings only ever become text, never markup.

/** @typedef {Node | string} Content */

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(title: string, ...content: Content[]) => HTMLElement} */
export const card = (title, ...content) => html("section", {}, html("h2", {}, title), ...content);

/** @type {(title: string, ...content: Content[]) => HTMLElement} */
export const wideCard = (title, ...content) => html("section", { class: "wide" }, html("h2", {}, title), ...content);

/** @param {string} text */
export const faint = (text) => html("span", { class: "faint" }, text);

/**
 * @param {string[]} headings
 * @param {Content[][]} rows
 * @param {string} whenEmpty
 */
export function table(headings, rows, whenEmpty) {
  if (rows.length === 0) return faint(whenEmpty);
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
}

/** @param {[string, string][]} entries */
export function figures(entries) {
  const items = entries.map(([name, value]) => html("div", {}, faint(name), html("strong", {}, value)));
  return html("section", { class: "wide figures" }, ...items);
}

/** @param {import("./api.js").Sandbox} sandbox */
export function state({ state, end_reason }) {
  return html("span", { class: state }, end_reason ? `${state} (${end_reason.replaceAll("_", " ")})` : state);
}

/** @param {number} amount Small ones keep two digits, since a short sandbox costs far less than a cent. */
export function dollars(amount) {
  const digits = amount > 0 && amount < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return amount.toLocaleString("en-US", { style: "currency", currency: "USD", ...digits });
}

/** @param {number} ms */
export function duration(ms) {
  /** @type {[string, number][]} */
  const units = [
    ["h", 3_600_000],
    ["min", 60_000],
    ["s", 1000],
  ];
  const [unit, size] = units.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${Number((ms / size).toPrecision(3))} ${unit}`;
}

/** @param {string} time */
export const moment = (time) => new Date(time).toLocaleString();
