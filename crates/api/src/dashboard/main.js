// Chooses the page, keeps it fresh, and signs in.

import { SignInNeeded } from "./api.js";
import { overview } from "./overview.js";
import { sandboxPage } from "./sandbox.js";

const REFRESH_MS = 5000;

/** @param {string} selector */
const find = (selector) => /** @type {HTMLInputElement} */ (document.querySelector(selector));
const [main, period, problem, signIn, signOut, key] = [
  "main",
  "#period",
  "#problem",
  "#sign-in",
  "#sign-out",
  "#key",
].map(find);

/** Counts renderings, so that a slow one does not overwrite a later one. */
let latest = 0;

/** @param {Promise<unknown>} [work] */
async function show(work) {
  const turn = ++latest;
  const id = location.hash.match(/^#\/sandboxes\/(.+)/)?.[1];
  /** @type {HTMLElement[] | Error} */
  const page = await Promise.resolve(work)
    .then(() => (id ? sandboxPage(id, show) : overview(Number(period.value))))
    .catch((error) => error);
  if (turn !== latest) return;

  // After a transient error, the previous figures stay visible below the message.
  if (Array.isArray(page)) main.replaceChildren(...page);
  if (page instanceof SignInNeeded) {
    sessionStorage.removeItem("key");
    main.replaceChildren();
  }
  problem.textContent = Array.isArray(page) ? "" : page.message;
  problem.hidden = !problem.textContent;
  signIn.hidden = !(page instanceof SignInNeeded);
  signOut.hidden = !sessionStorage.getItem("key");
  period.hidden = Boolean(id) || !signIn.hidden;
  if (signIn.hidden) refreshLater(turn);
}

/** @param {number} turn */
function refreshLater(turn) {
  // A hidden tab asks for nothing, and text that is being selected is left alone.
  const busy = () => document.hidden || getSelection()?.isCollapsed === false;
  setTimeout(() => turn === latest && (busy() ? refreshLater(turn) : show()), REFRESH_MS);
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", key.value.trim());
  key.value = "";
  show();
});
signOut.onclick = () => {
  sessionStorage.removeItem("key");
  show();
};
period.onchange = () => show();
window.onhashchange = () => show();
show();
