"""Inside a child: runs the tiny models of the self-check in PyTorch."""

import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from opblame.converters.backend import UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import ControlCommands, Failed, Stored, Traced, Versions
from opblame.converters.pytorch.reasons import reason

OPS: dict[str, Callable[..., torch.Tensor]] = {
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Relu": torch.relu,
    "Softmax": lambda x: x.softmax(-1),
    "Add": torch.add,
    "MatMul": torch.matmul,
    "Conv": torch.conv2d,
}


class Chain(torch.nn.Module):
    def __init__(self, ops: list[str], weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.ops, self.weights = ops, torch.nn.ParameterDict(weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for op in self.ops:
            x = OPS[op](x, self.weights[op]) if op in self.weights else OPS[op](x)
        return x


class Host(ControlCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> Versions:
        return {"torch": str(torch.__version__)}

    def control(self, ops: list[str], given: Stored, gpu: bool) -> Traced | Failed:
        if gpu and not torch.cuda.is_available():
            raise UnavailableError(f"PyTorch {torch.__version__} finds no CUDA GPU")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        weights = {name: torch.tensor(array) for name, array in tensors.arrays_from_json(given).items()}
        x = weights.pop("x")
        try:
            with torch.no_grad():
                y = self.compute(Chain(ops, weights).eval(), x, gpu)
        except (UnavailableError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            return Failed(failure=reason(error))
        return Traced(values=tensors.to_json(tensors.store(self.folder, {"y": y.cpu().numpy()})))

    def compute(self, module: Chain, x: torch.Tensor, gpu: bool) -> torch.Tensor:
        device = "cuda" if gpu else "cpu"
        return module.to(device).forward(x.to(device))
