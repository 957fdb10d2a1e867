"use strict";

const FILES_LISTED = 12;
const LITTER = /(^|\/)(\.|__MACOSX\/)/;

// A dropped folder gives its files, each named by its path.
async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const [reader, found] = [entry.createReader(), []];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return found;
    for (const inner of batch) found.push(...(await filesIn(inner)));
  }
}

async function dropped({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry());
  if (!entries.some((entry) => entry?.isDirectory)) return [...files].map((file) => [file.name, file]);
  return (await Promise.all(entries.filter(Boolean).map(filesIn))).flat();
}

// A folder that holds a model stands for its content. Any other is a data set, and keeps its name.
function withoutWrapping(found) {
  const top = found.find(([name]) => /^[^/]+\/[^/]+$/.test(name) && (ONNX.test(name) || PROGRAM.test(name)))?.[0].split("/")[0];
  return found.map(([name, file]) => [top && name.startsWith(`${top}/`) ? name.slice(top.length + 1) : name, file]);
}

function megabytes(bytes) {
  return bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function setUp(form) {
  const [picker, list, problem, bar, status] = ["[type=file]", ".files", "[role=alert]", "progress", "output"].map(
    (selector) => form.querySelector(selector),
  );
  const button = form.elements.verify;
  const chosen = new Map(); // From each file's name to the file.
  const settled = new Map(); // From a name to the role that the user gave it.
  let roles = new Map();
  const withRole = (role) => [...roles.keys()].filter((name) => roles.get(name) === role);

  function add(found) {
    const sorted = withoutWrapping(found).sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    for (const [name, file] of sorted) if (!LITTER.test(name)) chosen.set(name, file);
    show();
  }

  // A row for each file, or for all that share a folder and a role, or for many inputs.
  function show(focused) {
    roles = guessRoles([...chosen.keys()], settled);
    const isCrowd = (role) => role !== "" && withRole(role).length > FILES_LISTED;
    const crowds = new Set([...new Set(roles.values())].filter(isCrowd));
    const groups = new Map();
    for (const [name, role] of roles) {
      const key = name.includes("/") ? `${role}/${name.split("/")[0]}` : crowds.has(role) ? `${role}/` : name;
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(name);
    }
    list.replaceChildren(...[...groups.values()].map(rowOf));
    [...list.querySelectorAll("select")].find((select) => select.ariaLabel === focused)?.focus();
    settle("");
  }

  function rowOf(names) {
    const row = form.querySelector("template").content.firstElementChild.cloneNode(true);
    const [title, size, role, remove, meaning] = row.children;
    title.textContent = names.length > 1 ? `${names[0]} and ${names.length - 1} more` : names[0];
    size.textContent = megabytes(names.reduce((sum, name) => sum + chosen.get(name).size, 0));
    role.value = roles.get(names[0]);
    role.ariaLabel = `Role of ${title.textContent}`;
    meaning.textContent = role.selectedOptions[0].dataset.meaning;
    meaning.className = role.value ? "quiet" : "caution";
    role.onchange = () => {
      for (const name of names) settled.set(name, role.value);
      show(role.ariaLabel);
    };
    remove.onclick = () => {
      for (const name of names) for (const map of [chosen, settled]) map.delete(name);
      show();
      picker.focus();
    };
    return row;
  }

  function settle(message) {
    problem.textContent = message;
    status.textContent = "";
    bar.hidden = true;
    button.disabled = false;
  }

  function send() {
    if (withRole("").length) return settle(`Say what ${withRole("")[0]} is, or remove it.`);
    if (withRole("model").length !== 1) return settle("Exactly one file must have the role of model.");
    const bytes = [...chosen.values()].reduce((sum, file) => sum + file.size, 0);
    if (bytes > form.dataset.mostBytes) return settle(`The files hold ${megabytes(bytes)}, which is over the limit.`);
    const body = new FormData(form);
    for (const { name, value } of form.querySelectorAll("textarea")) {
      body.delete(name); // Each line is one value of a field that repeats.
      for (const line of value.split("\n")) body.append(name, line.trim());
    }
    for (const [name, role] of roles) body.append(role, chosen.get(name), name);

    const request = new XMLHttpRequest(); // fetch can't report an upload's progress.
    request.open("POST", "/upload");
    request.responseType = "json";
    request.setRequestHeader("X-CSRF", form.dataset.csrf);
    request.upload.onprogress = ({ loaded, total }) => {
      bar.value = loaded / total;
      status.textContent = `${megabytes(loaded)} of ${megabytes(total)}`;
    };
    request.onerror = () => settle("The upload broke off. Check the connection.");
    request.onload = () => {
      if (request.status === 202) return location.assign(`/runs/${request.response.id}`);
      if (request.responseURL.includes("/sign-in")) return settle("You were signed out. Reload the page.");
      settle(request.response?.detail ?? `The server answered ${request.status}.`);
    };
    settle("");
    button.disabled = true;
    bar.hidden = false;
    request.send(body);
  }

  for (const input of form.querySelectorAll("[type=file]")) {
    input.onchange = () => {
      add([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = "";
    };
  }
  form.onsubmit = (event) => {
    event.preventDefault();
    if (bar.hidden) send();
  };
  // The whole page takes a drop, or a near miss would open the file in place of the page.
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      event.preventDefault();
      form.classList.toggle("dragging", name === "dragover");
      if (name === "drop" && bar.hidden) dropped(event.dataTransfer).then(add, () => settle("A dropped folder can't be read."));
    });
  }
}

document.querySelectorAll("form#upload").forEach(setUp);
