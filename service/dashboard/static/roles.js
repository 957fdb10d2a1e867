"use strict";

// Guesses from their names what each of an upload's files is. An empty role means that the user must say.

const ARCHIVE = /\.(zip|tar|tgz|tar\.(gz|bz2|xz))$/i;
const PROGRAM = /\.(pt2|ts|jit|torchscript|pdmodel)$/i;
const ONNX = /\.onnx$/i;
const ENGINE = /\.(engine|plan|trt)$/i;
const ARRAYS = /\.(npz|npy|safetensors|pt|pth|pb|json)$/i;
const WEIGHTS = /(\.onnx[._]data|\.(data|bin|weights|pdiparams))$/i;
const NAMED_INPUTS = /^(input|sample|data|calib|test_data)|\.inputs?\b/i;
const NOT_INPUTS = /^(expect|output|golden|label|result)[^/]*$|(config|token|vocab|manifest|metadata|report)[^/]*\.json$/i;
const DERIVED = /convert|quant|int[48]|[bf]p?f?16|half|qdq|optimi[sz]|[._-]opt\b|simplif|[._-]sim\b|slim|fixed|export/i;

function stemOf(name) {
  return name.replace(/(\.onnx)?[._][^._]*$/i, "").toLowerCase();
}

// A .json may be Paddle's model and a .pt may be TorchScript, so the other files decide.
function findPrograms(names) {
  const isPaddle = (name) => /\.json$/i.test(name) && (names.length === 1 || names.includes(name.replace(/json$/i, "pdiparams")));
  const sure = names.filter((name) => PROGRAM.test(name) || isPaddle(name));
  if (sure.length || names.some((name) => ONNX.test(name))) return sure;
  const archives = names.filter((name) => ARCHIVE.test(name) && (names.length === 1 || !NAMED_INPUTS.test(name)));
  return archives.length ? archives : names.filter((name) => /\.pth?$/i.test(name) && !NAMED_INPUTS.test(name));
}

// The model and the converted file, where the names leave no doubt.
function findModels(names) {
  const [programs, graphs] = [findPrograms(names), names.filter((name) => ONNX.test(name))];
  const only = (list) => (list.length === 1 ? list[0] : undefined);
  if (programs.length) return [only(programs), only(graphs)];
  if (graphs.length !== 2) return [only(graphs), undefined];
  const extendsOther = (name) => graphs.some((other) => other !== name && stemOf(name).startsWith(stemOf(other)) && /^\W|^_/.test(stemOf(name).slice(stemOf(other).length)));
  const derived = only(graphs.filter((name) => DERIVED.test(name))) ?? only(graphs.filter((name) => DERIVED.test(name) && extendsOther(name)));
  return [derived && graphs.find((name) => name !== derived), derived];
}

// `settled` maps the names whose role the user has chosen to that role.
function guessRoles(names, settled) {
  const having = (role) => names.find((name) => settled.get(name) === role);
  const candidates = names.filter((name) => !name.includes("/") && ["model", "converted", undefined].includes(settled.get(name)));
  let [model, converted] = findModels(candidates);
  if (having("model") || having("converted")) {
    const free = candidates.filter((name) => !settled.has(name) && (ONNX.test(name) || name === model));
    const other = free.length === 1 ? free[0] : undefined;
    [model, converted] = [having("model") ?? other, having("converted") ?? (ONNX.test(other) ? other : undefined)];
  }
  function ownerOf(name) {
    const owners = [[model, "model_data"], [converted, "converted_data"]].filter(([file]) => file && !/\.pt[2h]?$/i.test(file));
    const fitting = owners.filter(([file]) => stemOf(file) === stemOf(name) && ONNX.test(file) !== /pdiparams$/i.test(name));
    if (fitting.length === 1) return fitting[0][1];
    return owners.length === 1 && (WEIGHTS.test(name) || !/\.[a-z]{1,4}$/i.test(name)) ? owners[0][1] : "";
  }
  function roleOf(name) {
    if (settled.has(name)) return settled.get(name);
    if (name === model) return "model";
    if (name === converted) return "converted";
    if (ENGINE.test(name)) return "engine";
    if (ONNX.test(name) || PROGRAM.test(name)) return "";
    if (NOT_INPUTS.test(name) && !NAMED_INPUTS.test(name)) return "";
    if (ARRAYS.test(name) || (ARCHIVE.test(name) && NAMED_INPUTS.test(name))) return "inputs";
    return ownerOf(name);
  }
  return new Map(names.map((name) => [name, roleOf(name)]));
}
