"""Faults of PyTorch's two exporters, each in the smallest module that has it."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Fault:
    module: type[nn.Module]
    node: str
    op: str
    kind: str
    line: str
    """How the line of source that has it ends."""
    remedy: str = ""


class SumPool(nn.Module):
    """Both exporters ignore the divisor."""

    def forward(self, x):
        return functional.avg_pool2d(x, 2, divisor_override=1)


class GuardedLog(nn.Module):
    """The optimiser takes the guard for a zero."""

    def forward(self, x):
        return torch.log(x.relu() + 1e-8)


class Median(nn.Module):
    def forward(self, x):
        return x.median(dim=-1).values


class LogGamma(nn.Module):
    def forward(self, x):
        return torch.lgamma(x)


POOLING = "return functional.avg_pool2d(x, 2, divisor_override=1)"

# torch.export
WRONG = Fault(SumPool, "avg_pool2d", "aten.avg_pool2d.default", "values", POOLING)
OPTIMISED_AWAY = Fault(GuardedLog, "add", "aten.add.Tensor", "nan", "+ 1e-8)", remedy="optimize=False")
MISSING = Fault(Median, "median", "aten.median.dim", "unsupported", "x.median(dim=-1).values")

# TorchScript
SCRIPT_WRONG = Fault(SumPool, "avg_pool2d", "aten::avg_pool2d", "values", POOLING)
SCRIPT_MISSING = Fault(LogGamma, "lgamma", "aten::lgamma", "unsupported", "torch.lgamma(x)")


class Untranslatable(nn.Module):
    """Ops with no translation: before others, inside a branch, as an output, and for one type only."""

    NODES = frozenset({MISSING.node, "digamma", "digamma_1", "cond", "clamp"})

    def __init__(self):
        super().__init__()
        self.missing = MISSING.module()

    def forward(self, x):
        middle = self.missing(x.sin()).exp()
        curve = torch.digamma(x.abs() + 1) + 1
        branch = torch.cond(x.sum() > 0, lambda t: torch.digamma(t * t + 1), torch.sin, (x,))
        bounded = x.long().clamp(0.5, 2).sqrt()
        return middle.neg(), bounded, curve, branch.tanh(), torch.digamma(x.cosh())


class Edges(nn.Module):
    """Exported wrongly only for a fully masked row, a row of zeros, a large integer and an empty axis."""

    NODES = frozenset({"scaled_dot_product_attention", "add", "div_1", "any_1"})

    def forward(self, x, keep, count, flags):
        attended = functional.scaled_dot_product_attention(x, x, x, keep)
        unit = x / (x.norm(dim=-1, keepdim=True) + 1e-8)
        return attended, unit, torch.div(count.abs(), 3, rounding_mode="floor"), flags.any(dim=1)


class StaleView(nn.Module):
    """TorchScript's exporter does not carry a write over to a view that was made before it."""

    NODES = ("add",)

    def forward(self, x):
        y = x * 2
        view = y[:, :2]
        y.add_(1)
        return view.exp(), y.sin()


class QuantisedElu(nn.Module):
    """TorchScript's exporter lacks it."""

    NODES = ("elu",)

    def forward(self, x):
        return torch.ops.quantized.elu(torch.quantize_per_tensor(x, 0.1, 64, torch.quint8), 0.1, 64).dequantize()


class DynamicallyQuantised(nn.Sequential):
    """TorchScript's exporter lacks these products."""

    NODES = ("linear_dynamic", "linear_dynamic_1")

    def __init__(self):
        layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval()
        super().__init__(*torch.ao.quantization.quantize_dynamic(layers, {nn.Linear}))
