"""A Paddle inference model, which Paddle2ONNX converts."""

from pathlib import Path

from opblame.verifier.execution.targets import toolchain_with
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.paddle_files import weights_of
from opblame.verifier.sources.source import Source

REQUIREMENTS = "paddlepaddle paddle2onnx packaging"


class PaddleModel(Source):
    framework = "Paddle"
    package = "opblame.converters.paddle"

    def __init__(self, space: Workspace, path: Path, toolchain: str = "") -> None:
        weights_of(path)  # Refuses a Git LFS pointer, before Paddle takes its seconds to start.
        needs = f"{path.name} needs Paddle and Paddle2ONNX"
        super().__init__(space, path, toolchain_with(["paddle", "paddle2onnx"], toolchain, needs, REQUIREMENTS))
        reply = self._load()
        if "refusal" in reply:
            raise InputError(f"{path.name} {reply['refusal']}")
        if "failure" in reply:
            raise InputError(
                f"Paddle {self._child.versions['paddle']} can't load {path.name}: {reply['failure'].rstrip('.')}. "
                "Save it again, or add a toolchain with the Paddle that saved it."
            )
        self._describe(reply)
