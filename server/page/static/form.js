// Keeps what is typed into the form, and sends each file as soon as it is chosen. It builds on page.js.
"use strict";

const form = document.getElementById("new-job");
const fileInputs = [...form.querySelectorAll("input[type=file]")];
const fields = [...form.querySelectorAll("input, textarea, select")].filter(
  (field) => !["file", "hidden", "submit"].includes(field.type),
);

function typed() {
  return Object.fromEntries(fields.map((one) => [one.name, one.type === "checkbox" ? one.checked : one.value]));
}

function valueFromServer(field) {
  if (field.type === "checkbox") return field.defaultChecked;
  return field.options ? field.querySelector("[selected]").value : field.defaultValue;
}

let onServer = Object.fromEntries(fields.map((field) => [field.name, valueFromServer(field)]));
let sending = Promise.resolve(true); // whether every file so far has arrived
let unsent = 0;

// The report is of the form as the server has it, so it is hidden while the form differs from that.
function noteChange() {
  const now = JSON.stringify(typed());
  const lacksFile = unsent > 0 || fileInputs.some((input) => !input.validity.valid);
  document.getElementById("form-and-report").classList.toggle("changed", lacksFile || now !== JSON.stringify(onServer));
  try {
    sessionStorage.setItem(location.pathname, now);
  } catch {} // it is full or turned off, and the server still has what was sent
}

// This tab's storage outlasts a reload, Back, and signing in again.
function restoreTyped() {
  let saved = {};
  try {
    saved = JSON.parse(sessionStorage.getItem(location.pathname)) ?? {};
  } catch {}
  for (const field of fields.filter((one) => one.name in saved)) {
    field[field.type === "checkbox" ? "checked" : "value"] = saved[field.name];
    if (saved[field.name] !== onServer[field.name]) field.closest("details")?.setAttribute("open", "");
  }
  noteChange();
}

function post(body, onProgress) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest(); // since fetch cannot say how far it has come
    request.open("POST", location.pathname);
    request.responseType = "document";
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () => resolve(request);
    request.send(body);
  });
}

// Does it as typing would, so that the browser's Undo brings the old text back.
function replaceText(field, text) {
  field.focus();
  field.select();
  if (field.value && field.value !== text && document.activeElement === field) document.execCommand("insertText", false, text);
  if (field.value !== text) field.value = text;
}

// Has the server keep the form and any files, and shows what it made of them. Returns whether that worked.
async function keep(name, files, say) {
  const values = typed();
  const body = new FormData(form);
  fileInputs.forEach((input) => body.delete(input.name));
  files.forEach((file) => body.append(name, file));
  body.set("action", "keep");
  const { status, response } = await post(body, (share) => say(`Sending: ${Math.floor(100 * share)}%`));
  if (status === 401) {
    location.assign(`/sign-in?interrupted=true&then=${location.pathname}`);
    return false;
  }
  if (status !== 200) {
    const cause = response?.querySelector("section [role=alert]")?.textContent ?? "The server did not answer.";
    say(`It was not sent. ${cause}`, true);
    return false;
  }
  if (name === "task_files") replaceText(form.elements.task, (values.task = response.getElementById("task").value));
  // A file does not take over the encoding of the one that it replaces.
  const encoding = form.elements[{ file: "encoding", examples: "examples_encoding" }[name]];
  if (encoding) encoding.value = values[encoding.name] = response.getElementById(encoding.id).value;
  onServer = values;
  patchRegions("[data-kept]", response);
  for (const field of fields) field.classList.toggle("named", response.getElementById(field.id).matches(".named"));
  say("");
  return !response.getElementById("problem");
}

// Sends one thing after another, since each sends the ids of the files before it.
function inTurn(send) {
  unsent += 1;
  noteChange();
  sending = sending.then(async (wentWell) => {
    const hasArrived = await send();
    unsent -= 1;
    noteChange();
    return hasArrived && wentWell;
  });
}

function sendFiles(input, files) {
  const line = input.parentElement.querySelector(".sending");
  function say(text, isBad = false) {
    line.textContent = text;
    line.classList.toggle("bad-text", isBad);
    // The browser then holds every button back, or the job would be made of the file before this one.
    input.setCustomValidity(isBad ? `${text} Choose a file again, or reload the page to go on without it.` : "");
    noteChange();
  }
  if (!unsent) sending = Promise.resolve(true);
  if (files.reduce((bytes, file) => bytes + file.size, 0) > Number(form.dataset.maxUpload)) {
    const limit = `${files[0].name} is over this server's limit of ${form.dataset.maxUploadWords}, and was not sent.`;
    say(`${limit} Split it, or compress it with gzip.`, true);
  } else if (files.length) {
    say("Sending");
    inTurn(() => keep(input.name, files, say));
  }
}

// A file that is dropped anywhere is taken, since the browser would otherwise leave the form to show it.
function takeDroppedFiles() {
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  const zoneOf = (event) => event.target.closest?.(".drop") ?? document.getElementById("drop");
  const mark = (zone) => form.querySelectorAll(".drop").forEach((one) => one.classList.toggle("over", one === zone));
  document.addEventListener("dragover", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    mark(zoneOf(event));
  });
  document.addEventListener("dragleave", () => mark(null));
  document.addEventListener("drop", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    mark(null);
    const files = [...event.dataTransfer.files];
    const isTask = files.some((file) => /\.toml$/i.test(file.name));
    const input = isTask ? form.elements.task_files : zoneOf(event).querySelector("input[type=file]");
    input.closest("details")?.setAttribute("open", "");
    sendFiles(input, input.multiple ? files : files.slice(0, 1));
  });
}

form.addEventListener("input", noteChange);
form.addEventListener("change", ({ target }) => {
  if (target.type === "file") {
    sendFiles(target, [...target.files]);
    target.value = "";
  } else if ("rereads" in target.dataset && (form.elements.upload.value || form.elements.examples_upload.value)) {
    inTurn(() => keep("", [], () => {}));
  }
});

// A button that is pressed while a file is on its way acts once the file has arrived.
let waitingButton = null;
form.addEventListener("submit", async (event) => {
  if (!unsent) return;
  event.preventDefault();
  const isFirst = !waitingButton;
  waitingButton = event.submitter;
  if (!isFirst) return;
  let wentWell = true;
  while (unsent) wentWell = await sending;
  const button = waitingButton;
  waitingButton = null;
  document.getElementById("busy").textContent = "";
  if (wentWell) form.requestSubmit(button);
});

document.addEventListener("click", (event) => {
  const { insert, fills, goesTo } = event.target.dataset;
  if (insert !== undefined) {
    const template = form.elements.template;
    template.setRangeText(event.target.textContent, template.selectionStart, template.selectionEnd, "end");
    template.focus();
    noteChange();
  } else if (fills) {
    form.elements[fills].value = event.target.textContent;
    noteChange();
  } else if (goesTo) {
    event.preventDefault();
    const field = document.getElementById(goesTo);
    field.closest("details")?.setAttribute("open", "");
    field.focus();
  }
});

form.classList.add("scripted");
form.elements.template.selectionStart = form.elements.template.value.length;
takeDroppedFiles();
restoreTyped();
window.addEventListener("pageshow", restoreTyped); // after the browser has restored what it remembers
