"""Runs a cut in eager PyTorch, with a few units in the last place of noise wherever a kernel may round."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from opblame.converters.pytorch import internals as torch_internals
from opblame.converters.torch_trt.cutting import Cut
from opblame.converters.torch_trt.provenance import owner_of

Shake = Sequence[float]
"""The noise on a node's results, as shares of each element and of their rms."""


class Disturbed(fx.Interpreter):
    def __init__(self, cut: Cut, shakes: Mapping[str, Shake], seed: int, sign: int) -> None:
        """With a `sign` of 0 there is no noise."""
        super().__init__(cut.module())
        self._cut, self._shakes, self._sign = cut, shakes if sign else {}, sign
        self._signs = torch.Generator().manual_seed(seed)
        self._inputs = set(self.graph.find_nodes(op="placeholder")[len(cut.weights) :])

    def results(self) -> Sequence[Any]:
        with torch.no_grad():
            outputs: Sequence[Any] = self.run(*self._cut.weights.values(), *self._cut.inputs())
        return outputs

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node in self._inputs:
            readers = [reader for reader in node.users if not _is_exponent(node, reader)]
            shares = [self._shakes[owner][0] for owner in map(owner_of, readers) if owner in self._shakes]
            self._shake(value, max(shares, default=0), 0)
        elif node.op == "call_function" and (shake := self._shakes.get(owner_of(node))):
            self._shake(value, *shake)
        return value

    def _shake(self, value: Any, of_element: float, of_rms: float) -> None:
        if not (of_element and isinstance(value, torch.Tensor) and value.numel() and 0 not in value.stride()):
            return
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        # Noise on a mask of zeros and ones, as in (1 - mask) * -3e38, would excuse any result.
        if value.is_floating_point() and value.itemsize > 1 and ((value != 0) & (value != 1)).any():
            wide = value.to(torch.promote_types(value.dtype, torch.float32))
            # A mask swallows what is added to it in the same way everywhere. Noise on it would excuse any result.
            ordinary = wide.abs() < min(1e30, torch.finfo(value.dtype).max / 2)
            typical = wide[ordinary & (wide > -9e3)].double().square().mean().sqrt().nan_to_num()
            signs = self._sign * (torch.randint(2, value.shape, generator=self._signs) * 2 - 1)
            value.copy_(torch.where(ordinary, wide + signs * (of_element * wide + of_rms * typical), wide))


def _is_exponent(operand: fx.Node, reader: fx.Node) -> bool:
    """Noise there makes a negative base's power NaN."""
    return torch_internals.arguments(reader).get("exponent") is operand
