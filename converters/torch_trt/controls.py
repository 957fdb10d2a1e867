"""Inside a child: runs the tiny models of the self-check through Torch-TensorRT."""

import torch

from opblame.converters.backend import RefusedError
from opblame.converters.process.messages import Versions
from opblame.converters.pytorch import controls
from opblame.converters.torch_trt import internals
from opblame.converters.torch_trt.compiling import Compiler, Mode


class Host(controls.Host):
    def describe(self) -> Versions:
        return internals.load().versions()

    def compute(self, module: controls.Chain, x: torch.Tensor, gpu: bool) -> torch.Tensor:
        compiled = Compiler(Mode(gpu=gpu)).compile(torch.export.export(module, (x,)), [x])
        for why in compiled.fallbacks.values():
            raise RefusedError(why)
        y: torch.Tensor = compiled([x])[0]
        return y
