// Keeps the page up to date, and takes dropped files. Without it, everything else still works.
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

async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  // The session has ended or the job is gone, and the page that says so is another one.
  if (response.status === 401 || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of document.querySelectorAll("[data-live]")) {
    patch(region, fresh.getElementById(region.id));
  }
}

function keepUpdating() {
  const stale = document.getElementById("stale");
  const pause = document.getElementById("pause-updates");
  let isPaused = false;
  pause.hidden = false;
  pause.addEventListener("click", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume updates" : "Pause updates";
  });

  async function turn() {
    if (!isPaused && !document.hidden) {
      stale.hidden = await update().then(() => true, () => false);
    }
    setTimeout(turn, UPDATE_MILLISECONDS);
  }
  setTimeout(turn, UPDATE_MILLISECONDS);
}

// A file that is dropped anywhere is taken, since the browser would otherwise leave the form to show it.
function takeDroppedFiles(form) {
  const zone = document.getElementById("drop");
  const input = form.querySelector("input[type=file]");
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  document.addEventListener("dragover", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    zone.classList.add("over");
  });
  document.addEventListener("dragleave", () => zone.classList.remove("over"));
  document.addEventListener("drop", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    zone.classList.remove("over");
    const first = new DataTransfer();
    first.items.add(event.dataTransfer.files[0]);
    input.files = first.files;
    input.dispatchEvent(new Event("change"));
  });
  input.addEventListener("change", () => document.getElementById("kept-file")?.remove());
}

// Says what the server is doing, and keeps a double click from sending the file twice.
function showWhenBusy(form) {
  const busy = document.getElementById("busy");
  let sentAt = -Infinity;
  form.addEventListener("submit", (event) => {
    if (event.timeStamp - sentAt < UPDATE_MILLISECONDS) return event.preventDefault();
    sentAt = event.timeStamp;
    busy.textContent = event.submitter.dataset.busy;
  });
  window.addEventListener("pageshow", () => (busy.textContent = ""));
}

// A notice tells of what was just done, so a reload or a copied link should not repeat it.
function forgetNotice() {
  const address = new URL(location.href);
  if (!address.searchParams.has("done")) return;
  address.searchParams.delete("done");
  address.hash = ""; // a redirect keeps that of the form
  history.replaceState(null, "", address);
}

forgetNotice();
if (document.querySelector("[data-live]")) keepUpdating();
if (document.querySelector("[data-reloads]")) setTimeout(() => location.reload(), RELOAD_MILLISECONDS);
const newJob = document.getElementById("new-job");
if (newJob) {
  takeDroppedFiles(newJob);
  showWhenBusy(newJob);
}
