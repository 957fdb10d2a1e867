"""Writes a Llama decoder with its cache from a config, in the plain ops that exporters give. Its weights are random."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, parser

POOL = 2**27
"""Each weight is a stretch of this many random numbers."""


@dataclass(frozen=True)
class Config:
    """By default TinyLlama's, which has 1.1 billion parameters."""

    layers: int = 22
    width: int = 2048
    inner: int = 5632
    heads: int = 32
    cached_heads: int = 4
    vocabulary: int = 32000

    @property
    def head(self) -> int:
        return self.width // self.heads


def write(path: Path, config: Config) -> int:
    """Returns the number of parameters, which lie in a file beside it."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {_graph(config)}')
    for node in model.graph.node:
        node.name = node.output[0]
    random, shapes = np.random.default_rng(0), _weights(config)
    pool = random.standard_normal(POOL, np.float32)
    with path.with_suffix(".data").open("wb") as data:
        for name, shape in shapes.items():
            weight = model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=shape)
            weight.data_location, size = TensorProto.EXTERNAL, int(np.prod(shape))
            for key, value in (("location", Path(data.name).name), ("offset", data.tell()), ("length", 4 * size)):
                weight.external_data.add(key=key, value=str(value))
            values = pool[random.integers(POOL - size) :][:size]
            (1 + values / 10 if len(shape) == 1 else values * np.float32(shape[0] ** -0.5)).tofile(data)
    onnx.save(model, path)
    return sum(int(np.prod(shape)) for shape in shapes.values())


def _weights(config: Config) -> dict[str, tuple[int, ...]]:
    width, inner, cached = config.width, config.inner, config.cached_heads * config.head
    layer = {"q": (width, width), "k": (width, cached), "v": (width, cached), "o": (width, width)}
    layer |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    shapes: dict[str, tuple[int, ...]] = {"embedding": (config.vocabulary, width), "head": (width, config.vocabulary)}
    for n in range(config.layers):
        shapes |= {f"w_{name}{n}": shape for name, shape in layer.items()}
        shapes |= {f"w_{name}{n}": (width,) for name in ("first", "second")}
    return shapes | {"w_last": (width,)}


def _graph(config: Config) -> str:
    head, groups = config.head, config.cached_heads
    caches = [f"{n}.{kind}" for n in range(config.layers) for kind in ("key", "value")]
    takes = ["int64[batch,tokens] input_ids", "int64[batch,total] attention_mask", "int64[batch,tokens] position_ids"]
    takes += [f'float[batch,{groups},past,{head}] "past_key_values.{cache}"' for cache in caches]
    gives = [f"float[batch,tokens,{config.vocabulary}] logits"]
    gives += [f'float[batch,{groups},total,{head}] "present.{cache}"' for cache in caches]
    rates = ", ".join(f"{10000 ** (-2 * n / head):.8f}" for n in range(head // 2))
    constants = f"""float eps = {{1e-5}}, float scale = {{{head**-0.5}}}, float nought = {{0}},
        float lowest = {{-1e30}}, float[{head // 2}] rates = {{{rates}}}, int64 one = {{1}}, int64[1] axis1 = {{1}},
        int64[1] axis2 = {{2}}, int64[2] axes12 = {{1, 2}}, int64[1] last = {{-1}},
        int64[4] by_head = {{0, 0, -1, {head}}},
        int64[5] by_group = {{0, {groups}, {config.heads // groups}, -1, {head}}},
        int64[4] ungrouped = {{0, {config.heads}, -1, {head}}}, int64[3] joined = {{0, 0, -1}}"""
    start = """x0 = Gather(embedding, input_ids)
        places = Unsqueeze(position_ids, last) real = Cast<to = 1>(places) half = Mul(real, rates)
        both = Concat<axis = -1>(half, half) angles = Unsqueeze(both, axis1) cos = Cos(angles) sin = Sin(angles)
        counts = CumSum<exclusive = 1>(attention_mask, one) seen = Unsqueeze(counts, axis1)
        earlier = LessOrEqual(seen, places) flags = Cast<to = 9>(attention_mask) unmasked = Unsqueeze(flags, axis1)
        allowed = And(earlier, unmasked) flat_bias = Where(allowed, nought, lowest)
        bias = Unsqueeze(flat_bias, axes12)"""
    end = f"{_norm(f'x{config.layers}', 'last_norm', 'w_last')} logits = MatMul(last_norm, head)"
    body = " ".join([start, *map(_layer, range(config.layers)), end])
    return f"llama ({', '.join(takes)}) => ({', '.join(gives)}) <{constants}> {{ {body} }}"


def _layer(n: int) -> str:
    def heads(name: str) -> str:
        return f"""{name}{n} = MatMul(first{n}, w_{name}{n}) {name}{n}_split = Reshape({name}{n}, by_head)
            {name}{n}_heads = Transpose<perm = [0, 2, 1, 3]>({name}{n}_split)"""

    def rotated(x: str) -> str:
        return f"""{x}_low, {x}_high = Split<axis = -1, num_outputs = 2>({x}_heads) {x}_minus = Neg({x}_high)
            {x}_turned = Concat<axis = -1>({x}_minus, {x}_low) {x}_cos = Mul({x}_heads, cos)
            {x}_sin = Mul({x}_turned, sin) {x}_rotated = Add({x}_cos, {x}_sin)"""

    return f"""{_norm(f"x{n}", f"first{n}", f"w_first{n}")} {" ".join(map(heads, "qkv"))}
        {rotated(f"q{n}")} {rotated(f"k{n}")}
        "present.{n}.key" = Concat<axis = 2>("past_key_values.{n}.key", k{n}_rotated)
        "present.{n}.value" = Concat<axis = 2>("past_key_values.{n}.value", v{n}_heads)
        keys{n} = Unsqueeze("present.{n}.key", axis2) values{n} = Unsqueeze("present.{n}.value", axis2)
        across{n} = Transpose<perm = [0, 1, 2, 4, 3]>(keys{n}) queries{n} = Reshape(q{n}_rotated, by_group)
        dots{n} = MatMul(queries{n}, across{n}) scaled{n} = Mul(dots{n}, scale) scores{n} = Add(scaled{n}, bias)
        shares{n} = Softmax(scores{n}) mixed{n} = MatMul(shares{n}, values{n}) each{n} = Reshape(mixed{n}, ungrouped)
        back{n} = Transpose<perm = [0, 2, 1, 3]>(each{n}) whole{n} = Reshape(back{n}, joined)
        attended{n} = MatMul(whole{n}, w_o{n}) middle{n} = Add(x{n}, attended{n})
        {_norm(f"middle{n}", f"second{n}", f"w_second{n}")}
        gate{n} = MatMul(second{n}, w_gate{n}) opened{n} = Sigmoid(gate{n}) silu{n} = Mul(gate{n}, opened{n})
        up{n} = MatMul(second{n}, w_up{n}) gated{n} = Mul(silu{n}, up{n}) down{n} = MatMul(gated{n}, w_down{n})
        x{n + 1} = Add(middle{n}, down{n})"""


def _norm(x: str, y: str, weight: str) -> str:
    return f"""{y}_square = Mul({x}, {x}) {y}_mean = ReduceMean({y}_square, last) {y}_safe = Add({y}_mean, eps)
        {y}_root = Sqrt({y}_safe) {y}_unit = Div({x}, {y}_root) {y} = Mul({y}_unit, {weight})"""
