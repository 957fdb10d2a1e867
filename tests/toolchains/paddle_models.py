"""Saves the Paddle models of the tests in the folder given. It runs in the toolchain `paddle`."""

import sys

import paddle
import paddle2onnx
from paddle import nn
from paddle.nn import functional
from paddle.static import InputSpec


class Sampler(nn.Layer):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, index):
        left, right = paddle.split(paddle.index_sample(paddle.tanh(self.project(x)), index), 2, axis=1)
        return functional.softmax(paddle.concat([right, left], 1) * 2)


class Faulty(nn.Layer):
    """Paddle2ONNX lacks lgamma, ignores a GRU's lengths, and makes every GELU the exact one."""

    def __init__(self):
        super().__init__()
        self.recur = nn.GRU(4, 4)

    def forward(self, x, lengths):
        y = self.recur(paddle.lgamma(paddle.exp(x)), sequence_length=lengths)[0]
        y = y.clone()
        y[:, 0] = 1.5
        y = y * 2 if x.sum() > 0 else paddle.cos(y)
        return paddle.sin(functional.gelu(y + x, approximate=True))


def save(layer, prefix, *specs):
    layer.eval()
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=specs, full_graph=True), prefix)


def save_in_the_old_format(prefix):
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        main, start = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, start):
            x = paddle.static.data("x", [2, 6])
            y = functional.softmax(paddle.static.nn.fc(x, 5))
        (executor := paddle.static.Executor()).run(start)
        paddle.static.save_inference_model(prefix, [x], [y], executor, program=main)


def main(folder):
    paddle.seed(0)
    prefix = f"{folder}/sampler/model"
    save(Sampler(), prefix, InputSpec([None, 8], "float32", "x"), InputSpec([None, 4], "int64", "index"))
    paddle2onnx.export(f"{prefix}.json", f"{prefix}.pdiparams", f"{folder}/sampler.onnx", optimize_tool=None)
    save(Faulty(), f"{folder}/faulty/model", InputSpec([3, 5, 4], "float32", "x"), InputSpec([3], "int64", "lengths"))
    save_in_the_old_format(f"{folder}/old/inference")


if __name__ == "__main__":
    main(sys.argv[1])
