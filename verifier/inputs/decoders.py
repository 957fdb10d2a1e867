"""The inputs of a decoder from step to step, by the names that optimum and transformers give them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import dynamic_axes, symbol_values
from opblame.verifier.inputs.values import cast, is_integer

Arrays = dict[str, Array]

PAST = re.compile(r"past(?:[._]key[._]values?)?(?![a-z])[._]?(.*)")
PRESENT = re.compile(r"presents?(?:[._]key[._]values?)?(?![a-z])[._]?(.*)")
CROSS = re.compile(r"encoder|cross")
LENGTH = re.compile(r"past|cache|seq|len", re.IGNORECASE)
TOKENS = ("decoder_input_ids", "input_ids", "token_ids", "tokens", "ids")
EMBEDDINGS = ("decoder_inputs_embeds", "inputs_embeds")
POSITIONS = ("decoder_position_ids", "position_ids", "cache_position")
SWITCHES = ("use_cache_branch", "use_cache")


@dataclass(frozen=True)
class Names:
    """What a user or a converted file calls the model's inputs and outputs, to their names in the model."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Decoder:
    """What it lacks is an empty name."""

    inputs: Mapping[str, Input]
    caches: Mapping[str, str]
    """Each past input, to the present output that feeds it."""
    cross: frozenset[str]
    """Those of the caches that hold an encoder's keys and values. They do not grow."""
    new: str
    """The input of a step's tokens, or of their embeddings."""
    logits: str
    mask: str
    positions: tuple[str, ...]
    switch: str
    """Tells a merged decoder whether there is a cache."""
    remembers: bool
    """Otherwise each step takes all the tokens so far."""
    takes_one: bool = False
    """The model takes one token a step, though a conversion of it has fixed their number."""

    @property
    def takes_tokens(self) -> bool:
        return bool(self.new) and is_integer(self.inputs[self.new].dtype)

    @property
    def emptied(self) -> list[str]:
        """The caches that a first step has nothing in."""
        return [
            name for name in self.caches if (self.switch or name not in self.cross) and not self.inputs[name].wrappers
        ]

    @property
    def derived(self) -> set[str]:
        """The inputs of a first step that follow from its tokens."""
        names = {*self.emptied, *self.positions, self.switch, self.mask if self._mask_is_flat else ""} - {""}
        is_declared = all(self.inputs[name].dims is not None for name in names)
        return names if self.new and self.emptied and is_declared else set()

    @property
    def _mask_is_flat(self) -> bool:
        return bool(self.mask) and len(self.inputs[self.mask].dims or "bk") == 2

    def first_step(self, arrays: Arrays) -> Arrays:
        """The same tokens, with an empty cache."""
        emptied = {name: self._empty(name, arrays) for name in self.emptied}
        return self.aligned(arrays | emptied, cached=False)

    def aligned(self, arrays: Arrays, cached: bool = True) -> Arrays:
        """With the positions and the mask that the lengths of the cache and of the tokens imply."""
        if not self.new:
            return arrays | self._switched(arrays, cached)
        past = self._past(arrays)
        total = past + arrays[self.new].shape[1]
        changes = {name: self._counting(name, arrays[name].shape, past, total) for name in self.positions}
        if self.mask and (mask := arrays[self.mask]).ndim:
            width = self._fixed_length(self.mask) or total
            keeps = np.broadcast_to(np.arange(width) < total, (*mask.shape[:-1], width))
            changes[self.mask] = cast(keeps, mask.dtype) if mask.ndim == 2 else mask[..., :width].copy()
        return arrays | changes | self._switched(arrays, cached)

    def completed(self, given: Arrays) -> Arrays:
        """A first step, of a user's tokens and whatever else of it they gave."""
        batch, count = given[self.new].shape[:2]
        stand_ins = {}
        for name in self.derived - given.keys():
            dims = self.inputs[name].dims or ()
            sizes = [batch if isinstance(dim, Axis) else dim for dim in dims]
            if name in self.positions and dims and isinstance(dims[-1], Axis):
                sizes[-1] = count
            stand_ins[name] = np.zeros(sizes, self.inputs[name].dtype)
        arrays = self.first_step(given | stand_ins) | given
        mask = given.get(self.mask)
        for name in stand_ins.keys() & set(self.positions):
            if mask is not None and mask.shape == arrays[name].shape:  # Padding takes no position.
                arrays[name] = cast(np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0), arrays[name].dtype)
        return {name: arrays[name] for name in self.inputs}

    def following(self, arrays: Arrays, fed: Arrays, logits: Array | None) -> Arrays:
        """`fed` are the inputs that the last step's outputs give as they are."""
        # On its cached branch, a merged decoder gives nothing for the encoder's keys and values.
        fed = {name: array for name, array in fed.items() if array.size or name not in self.cross}
        if self.new:
            fresh = fed[self.new] if self.new in fed else self._fresh(arrays[self.new], logits)
            count = fresh.shape[1] if fresh.ndim > 1 else 1
            changes = {name: self._extended(name, arrays[name], arrays[name][:, -1:]) for name in self._beside_new()}
            changes[self.new] = self._extended(self.new, arrays[self.new], fresh)
        else:
            count, changes = max(self._past(arrays | fed) - self._past(arrays), 1), {}
        for name in self.positions:
            old = np.atleast_1d(arrays[name])
            later = self._extended(name, old, old.max(axis=-1, keepdims=True) + 1 + np.arange(count), axis=-1)
            changes[name] = later if arrays[name].ndim else later[..., 0]
        if self.mask:
            changes[self.mask] = self._longer_mask(arrays[self.mask], count)
        changes = {name: cast(array, arrays[name].dtype) for name, array in changes.items()}
        return arrays | changes | self._switched(arrays, True) | fed

    def _fresh(self, old: Array, logits: Array | None) -> Array:
        """The greedy token. A model that takes a fixed number of them gets the best one after each of the last."""
        count = (self._fixed_length(self.new, 1) if self.remembers and not self.takes_one else 0) or 1
        if logits is None or not self.takes_tokens:
            return old[:, -count:]
        best = by_position(logits)[:, -count:].argmax(axis=-1)
        return np.repeat(best[:, -1:], count, axis=1) if best.shape[1] < count else best

    def _extended(self, name: str, old: Array, fresh: Array, axis: int = 1) -> Array:
        if self.remembers:
            return fresh
        joined = np.concatenate([old, cast(fresh, old.dtype)], axis)
        return np.take(joined, range(-(self._fixed_length(name, axis) or joined.shape[axis]), 0), axis)

    def _beside_new(self) -> list[str]:
        """Other inputs with a value for each token, such as its type."""
        dims, known = (self.inputs[self.new].dims or ())[:2], {self.new, self.mask, *self.positions, *self.caches}
        if not (dims and isinstance(dims[-1], Axis)) or dims[-1].symbol.startswith("?"):
            return []
        return [name for name, each in self.inputs.items() if name not in known and (each.dims or ())[:2] == dims]

    def _longer_mask(self, mask: Array, count: int) -> Array:
        """A mask with an axis of queries goes on from its last row."""
        if mask.ndim > 2:
            queries = count if self.remembers else mask.shape[-2] + count
            rows = np.minimum(np.arange(queries) + (mask.shape[-2] if self.remembers else 0), mask.shape[-2] - 1)
            mask = np.take(mask, rows, axis=-2)
        keep = mask.max(initial=0) if mask.ndim > 2 else 1
        if not (width := self._fixed_length(self.mask)):
            return np.concatenate([mask, np.full((*mask.shape[:-1], count), keep, mask.dtype)], axis=-1)
        # A static cache is filled from the left. Once it is full, or if it is padded on the left, it slides.
        used = int(np.flatnonzero((mask == keep).reshape(-1, width).any(axis=0)).max(initial=-1)) + 1
        slide = max(used + count - width, 0)
        longer = np.roll(mask, -slide, axis=-1)
        longer[..., max(used - slide, 0) : used - slide + count] = keep
        return longer

    def _counting(self, name: str, shape: tuple[int, ...], start: int, stop: int) -> Array:
        length = self._fixed_length(name) or stop - start
        counts = np.broadcast_to(start + np.arange(length), (*shape[:-1], length)) if shape else np.array(start)
        return cast(counts, self.inputs[name].dtype)

    def _switched(self, arrays: Arrays, cached: bool) -> Arrays:
        return {self.switch: np.full_like(arrays[self.switch], cached)} if self.switch else {}

    def _fixed_length(self, name: str, axis: int = -1) -> int:
        """0 where it is dynamic."""
        dims = self.inputs[name].dims
        return size if dims and isinstance(size := dims[axis], int) else 0

    def _past(self, arrays: Arrays) -> int:
        growing = ((name, self._length_axis(name)) for name in self.emptied if name not in self.cross)
        return next((arrays[name].shape[axis] for name, axis in growing if axis is not None), 0)

    def _empty(self, name: str, arrays: Arrays) -> Array:
        """TensorRT holds axes of one name to one size, so the encoder's cache may have to be zeros of full length."""
        declared, axis, shape = self.inputs[name], self._length_axis(name), list(arrays[name].shape)
        if axis is not None:
            others = {key: array.shape for key, array in arrays.items() if key not in self.caches}
            sizes = symbol_values([each for each in self.inputs.values() if not each.wrappers], others)
            symbol = dict(dynamic_axes(declared))[axis].symbol
            shape[axis] = sizes.get(symbol, [0])[0] if name in self.cross and not symbol.startswith("?") else 0
        return np.zeros(shape, declared.dtype)

    def _length_axis(self, name: str) -> int | None:
        """None for a static cache."""
        batch = (self.inputs[self.new].dims or ())[:1] if self.new else ()
        axes = [
            (at, axis)
            for at, axis in dynamic_axes(self.inputs[name])
            if axis not in batch and "batch" not in axis.symbol.lower()
        ]
        named = [at for at, axis in axes if LENGTH.search(axis.symbol)]
        return max(named or [at for at, _ in axes if at], default=None)


def by_position(logits: Array) -> Array:
    """As [rows, positions, vocabulary], whichever of the first two the model leaves out."""
    rows = logits.reshape(logits.shape[0] if logits.ndim > 1 else 1, -1, logits.shape[-1])
    return rows if rows.itemsize > 2 else rows.astype(np.float32)


def find_decoder(inputs: Sequence[Input], names: Names, state: bool, greedy: tuple[str, str] | None) -> Decoder | None:
    """With `state`, the user feeds other outputs back. `greedy` is the input of tokens and the logits they name."""
    by_name = {each.name: each for each in inputs}

    def named(*candidates: str) -> list[str]:
        found = (names.inputs[candidate] for candidate in candidates if candidate in names.inputs)
        return [name for name in dict.fromkeys(found) if not by_name[name].wrappers]

    def rank(name: str) -> int:
        return len(by_name[name].dims or ())

    caches = _caches(names)
    tokens = [name for name in named(*TOKENS) if is_integer(by_name[name].dtype) and rank(name) == 2]
    new = [*tokens, *(name for name in named(*EMBEDDINGS) if rank(name) == 3), ""][0]
    outputs = names.outputs
    logits = next((outputs[name] for name in ("logits", "lm_logits") if name in outputs), "")
    if caches and not logits and (first := next(iter(outputs.values()))) not in caches.values():
        logits = first if not any("hidden" in name for name in outputs if outputs[name] == first) else ""
    if greedy and rank(greedy[0]) == 2:
        new, logits = greedy
    if not (caches or (new and (logits or state))):
        return None
    # Beside inputs that are named for the decoder, the plain names are the encoder's.
    has_encoder = new in named("decoder_input_ids", "decoder_inputs_embeds") and bool(named("input_ids"))
    masks = named("decoder_attention_mask", *(() if has_encoder else ("attention_mask", "mask")))
    positions = named(*(name for name in POSITIONS if not (has_encoder and name == "position_ids")))
    return Decoder(
        by_name,
        caches,
        frozenset(name for label, name in names.inputs.items() if name in caches and CROSS.search(label)),
        new,
        logits,
        next((name for name in masks if by_name[name].dims != ()), ""),
        tuple(name for name in positions if not floats.is_float(by_name[name].dtype)),
        next((name for name in named(*SWITCHES) if by_name[name].dtype.kind == "b"), ""),
        remembers=bool(caches) or state,
    )


def _caches(names: Names) -> dict[str, str]:
    def keyed(pattern: re.Pattern[str], labels: Mapping[str, str]) -> dict[str, str]:
        matches = ((pattern.fullmatch(label), name) for label, name in labels.items())
        return {match[1].replace(".", "_"): name for match, name in matches if match}

    presents = keyed(PRESENT, names.outputs)
    if caches := {name: presents[key] for key, name in keyed(PAST, names.inputs).items() if key in presents}:
        return caches
    # A program's outputs have no names. transformers returns the logits, and then the cache in the order that it takes.
    pasts = list(dict.fromkeys(name for label, name in names.inputs.items() if label.startswith("past_key_values")))
    outputs = list(dict.fromkeys(names.outputs.values()))
    return dict(zip(pasts, outputs[1:], strict=True)) if len(pasts) == len(outputs) - 1 > 1 else {}
