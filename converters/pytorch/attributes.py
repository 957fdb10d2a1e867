"""What a module holds besides its parameters: a snapshot that tells what a call has changed, and undoes it."""

import logging
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

DEPTH = 3
"""Of containers and plain objects below a module."""
OWN_TABLES = ("_parameters", "_buffers", "_modules")
FAR = 1_000_003
"""A count of calls, and a prime, so that a counter which is taken modulo something has moved too."""


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._containers: dict[int, tuple[str, Any, Any]] = {}
        self._arrays: dict[int, tuple[str, Any, Any]] = {}
        self._buffers = [(each._buffers, dict(each._buffers)) for each in module.modules()]
        self._contents = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
        for name, each in module.named_modules():
            self._take(name, vars(each), DEPTH)

    def _take(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._containers or isinstance(value, torch.nn.Parameter | ModuleType | logging.Logger):
            return
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays[id(value)] = path, value, value.copy() if isinstance(value, np.ndarray) else value.clone()
        elif depth < 0 or isinstance(value, torch.nn.Module | type):
            return
        elif isinstance(value, dict):
            self._containers[id(value)] = path, value, dict(value)
            for key, item in value.items():
                if key not in OWN_TABLES:
                    self._take(_join(path, key), item, depth - 1)
        elif isinstance(value, list | deque | set | tuple):
            self._containers[id(value)] = path, value, list(value)
            for at, item in enumerate(value):
                self._take(_join(path, at), item, depth - 1)
        elif hasattr(value, "__dict__") and not callable(value):
            self._take(path, vars(value), depth)

    def changed(self) -> list[str]:
        """The attributes that are not as they were. Buffers are not among them."""
        names = [name for path, now, then in self._containers.values() for name in _changes(path, now, then)]
        return names + [path for path, now, then in self._arrays.values() if not _same(now, then)]

    def fast_forward(self) -> bool:
        """Move each whole number that has changed as far again as many calls would. False where there is none."""
        counters = [
            (now, key, now[key] + (now[key] - old) * FAR)
            for _, now, then in self._containers.values()
            if isinstance(then, dict)
            for key, old in then.items()
            if type(old) is int and type(now.get(key)) is int and now[key] != old
        ]
        for table, key, value in counters:
            table[key] = value
        return bool(counters)

    def restore_buffers(self) -> None:
        for table, entries in self._buffers:
            _refill(table, entries)
        for buffer, content in self._contents:
            _rewrite(buffer, content)

    def restore(self) -> None:
        for path, now, then in self._containers.values():
            if any(True for _ in _changes(path, now, then)):
                _refill(now, then)
        for _, now, then in self._arrays.values():
            _rewrite(now, then)
        self.restore_buffers()


def _join(path: str, key: object) -> str:
    return f"{path}.{key}".removeprefix(".")


def _changes(path: str, now: Any, then: Any) -> Iterator[str]:
    if isinstance(now, dict):
        yield from (_join(path, key) for key in now | then if now.get(key, now) is not then.get(key, now))
    elif len(now) != len(then) or any(new is not old for new, old in zip(now, then, strict=True)):
        yield path


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(items)


def _same(now: Any, then: Any) -> bool:
    if isinstance(now, torch.Tensor) and (now.is_meta or now.layout != torch.strided):
        return True
    return now.shape == then.shape and bool(((now == then) | (then != then)).all())


def _rewrite(now: Any, then: Any) -> None:
    if now.shape == then.shape and not _same(now, then):
        (now.detach() if isinstance(now, torch.Tensor) else now)[...] = then
