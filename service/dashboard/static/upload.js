"use strict";

const MODEL = /\.(onnx|pt2|ts|jit|torchscript|pdmodel|zip|tar|tgz|tar\.(gz|bz2|xz))$/i;
const INPUTS = /\.(npz|npy|safetensors|pt|pth|pb|json)$/i;
const INPUTS_OR_MODEL = /^(?!input).*\.(pt|pth|json)$/i;

// A .json may be Paddle's model and a .pt may be TorchScript, so the other files decide.
function isModel(name, names) {
  if (MODEL.test(name)) return true;
  if (!INPUTS_OR_MODEL.test(name)) return false;
  const hasWeights = (other) => /\.json$/i.test(other) && names.includes(other.replace(/json$/i, "pdiparams"));
  if (/\.json$/i.test(name)) return hasWeights(name) || names.length === 1;
  return !names.some((other) => MODEL.test(other) || hasWeights(other));
}

function megabytes(bytes) {
  return bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

function setUp(form) {
  const [picker, list, problem, bar, status] = ["[type=file]", ".files", "[role=alert]", "progress", "output"].map(
    (selector) => form.querySelector(selector),
  );
  const button = form.elements.verify;
  const chosen = new Map(); // From each file to the select that holds its role.
  const withRole = (role) => [...chosen].filter(([, select]) => select.value === role).map(([file]) => file);

  function guessRole({ name }, names) {
    if (isModel(name, names) && !withRole("model").length) return "model";
    if (MODEL.test(name)) return "converted";
    if (INPUTS.test(name)) return "inputs";
    const ofConverted = withRole("converted").some((file) => name.startsWith(file.name));
    return ofConverted ? "converted_data" : "model_data";
  }

  function add(files) {
    // Of a program and an ONNX file, the program is the source. Data finds its model once that is listed.
    const names = [...chosen.keys(), ...files].map(({ name }) => name);
    const rank = ({ name }) => (!isModel(name, names) ? 2 : /\.onnx$/i.test(name) ? 1 : 0);
    for (const file of [...files].sort((a, b) => rank(a) - rank(b))) {
      const row = form.querySelector("template").content.firstElementChild.cloneNode(true);
      const [name, size, role, remove] = row.children;
      name.textContent = file.name;
      size.textContent = megabytes(file.size);
      role.value = guessRole(file, names);
      role.ariaLabel = `Role of ${file.name}`;
      remove.onclick = () => {
        chosen.delete(file);
        row.remove();
        picker.focus();
      };
      chosen.set(file, role);
      list.append(row);
    }
    settle("");
  }

  function settle(message) {
    problem.textContent = message;
    status.textContent = "";
    bar.hidden = true;
    button.disabled = false;
  }

  function send() {
    if (withRole("model").length !== 1) return settle("Exactly one file must have the role of model.");
    const bytes = [...chosen.keys()].reduce((sum, file) => sum + file.size, 0);
    if (bytes > form.dataset.mostBytes) return settle(`The files hold ${megabytes(bytes)}, which is over the limit.`);
    const body = new FormData(form);
    for (const { name, value } of form.querySelectorAll("textarea")) {
      body.delete(name); // Each line is one value of a field that repeats.
      for (const line of value.split("\n")) body.append(name, line.trim());
    }
    for (const [file, role] of chosen) body.append(role.value, file);

    const request = new XMLHttpRequest(); // fetch can't report an upload's progress.
    request.open("POST", "/upload");
    request.responseType = "json";
    request.setRequestHeader("X-CSRF", form.dataset.csrf);
    request.upload.onprogress = ({ loaded, total }) => {
      bar.value = loaded / total;
      status.textContent = `${megabytes(loaded)} of ${megabytes(total)}`;
    };
    request.onerror = () => settle("The upload broke off. Check the connection, and that no file is a folder.");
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

  picker.onchange = () => {
    add(picker.files);
    picker.value = "";
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  // The whole page takes a drop, or a near miss would open the file in place of the page.
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      event.preventDefault();
      form.classList.toggle("dragging", name === "dragover");
      if (name === "drop" && bar.hidden) add(event.dataTransfer.files);
    });
  }
}

document.querySelectorAll("form#upload").forEach(setUp);
