"""Exports a program with some of its aten ops replaced by decompositions."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opblame.converters.process.messages import Exported, Failed
from opblame.converters.pytorch import identities
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.exporting import Exporter
from opblame.converters.pytorch.reasons import reason


def decompositions_of(op: str) -> dict[str, Callable[..., Any]]:
    """The op's own come first."""
    return {each.__name__: each for each in (*identities.BY_OP.get(op, ()), *identities.GENERAL)}


def sources_for(op: str) -> dict[str, str]:
    if not hasattr(torch.ops.aten, op):
        return {}
    sources = {name: inspect.getsource(function) for name, function in decompositions_of(op).items()}
    return {name: source[source.index("def ") :] for name, source in sources.items()}


def export_decomposed(
    program: Callable[[], ExportedProgram], chosen: dict[str, str], opset: int | None, optimize: bool, folder: Path
) -> Exported | Failed:
    applied: set[str] = set()

    def decompose(op: str, overload: Any, *args: Any, **kwargs: Any) -> Any:
        result = decompositions_of(op)[chosen[op]](overload, *args, **kwargs)
        applied.update([] if result is NotImplemented else [op])
        return result

    table = {}
    for op in chosen:
        packet = getattr(torch.ops.aten, op)
        for overload in (getattr(packet, name) for name in packet.overloads()):
            if torch._C._dispatch_has_kernel(overload.name()):
                table[overload] = partial(decompose, op, overload)
    try:
        decomposed = program().run_decompositions(table)
        if applied != chosen.keys():
            return {"failure": ""}
        return Exporter(Dataflow(decomposed), opset).export(optimize, folder)
    except Exception as error:
        traceback.print_exc()
        return {"failure": reason(error)}
