// Keeps the page up to date. Without it, everything else still works.
"use strict";

const UPDATE_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 15000;
const RELOAD_MILLISECONDS = 5000;

// Make `shown` like `fresh` in place, so that focus, selections, choices and unfolded texts survive.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patchChildren(shown, fresh);
}

// A child is known again by its id, or else by its kind and order. One that stays is never moved: that would blur it.
function patchChildren(shown, fresh) {
  const identity = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
  const waiting = new Map();
  for (const child of shown.childNodes) {
    if (!waiting.has(identity(child))) waiting.set(identity(child), []);
    waiting.get(identity(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const kept = waiting.get(identity(child))?.shift();
    if (kept) patch(kept, child);
    return kept ?? child;
  });
  for (const gone of [...waiting.values()].flat()) gone.remove();

  const focused = wanted.findIndex((child) => child.contains(document.activeElement));
  let place = shown.firstChild;
  wanted.forEach((child, index) => {
    if (child === place || index === focused) place = child.nextSibling;
    else shown.insertBefore(child, place);
  });
}

// A notice tells of what was just done. So a reload or a copied link does not repeat it, and only the updates ask
// for it again, until the server finds that it is no longer true.
const addressWithNotice = location.href;

function forgetNotice() {
  const address = new URL(location.href);
  if (!address.searchParams.has("done")) return;
  history.replaceState(null, "", address.pathname);
}

async function update(isWanted) {
  const address = document.getElementById("notice") ? addressWithNotice : location.href;
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  // The session has ended or the job is gone, and the page that says so is another one.
  if (response.status === 401 || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isWanted()) patchRegions("[data-live]", fresh);
}

function patchRegions(selector, fresh) {
  for (const region of document.querySelectorAll(selector)) {
    const counterpart = fresh.getElementById(region.id);
    if (counterpart) patch(region, counterpart);
    else region.remove();
  }
}

function keepUpdating() {
  const stale = document.getElementById("stale");
  const pause = document.getElementById("pause-updates");
  let isPaused = false;
  function setPaused(wanted) {
    isPaused = wanted;
    pause.textContent = isPaused ? "Resume updates" : "Pause updates";
  }
  pause.hidden = false;
  pause.addEventListener("click", () => setPaused(!isPaused));
  // While an action waits for its answer, its button stays as it was. So a second click is known for a repeat.
  document.addEventListener("submit", (event) => event.target.method === "post" && setPaused(true));
  window.addEventListener("pageshow", () => setPaused(false));

  async function turn() {
    if (!isPaused && !document.hidden) {
      stale.hidden = await update(() => !isPaused).then(() => true, () => false);
    }
    if (document.querySelector("[data-live]")) setTimeout(turn, UPDATE_MILLISECONDS);
    else pause.hidden = true;
  }
  setTimeout(turn, UPDATE_MILLISECONDS);
}

// The second click of a double click may land on the next page, where Retry has taken the place of Cancel.
function ignoreSecondClicks() {
  document.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (event.detail > 1 && button?.type === "submit") event.preventDefault();
  });
}

function sayWhenBusy(busy) {
  document.addEventListener("submit", (event) => (busy.textContent = event.submitter?.dataset.busy ?? ""));
  window.addEventListener("pageshow", () => (busy.textContent = ""));
}

forgetNotice();
ignoreSecondClicks();
if (document.getElementById("busy")) sayWhenBusy(document.getElementById("busy"));
if (document.querySelector("[data-live]")) keepUpdating();
if (document.querySelector("[data-reloads]")) setTimeout(() => location.reload(), RELOAD_MILLISECONDS);
document.getElementById("sign-out")?.addEventListener("submit", () => sessionStorage.clear());
