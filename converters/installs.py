"""Converters that are programs and not Python packages: where the user's own install is. Cheap to import."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Install:
    program: str
    variable: str
    """It names the install. Where it is not set, the program is looked for on the PATH."""
    source: str
    """How to get one."""
    tuning: tuple[str, ...] = ()
    """The variables that steer the program, which a sandbox passes on."""

    def under(self, home: Path) -> Path | None:
        """The program, given the install's folder, its `bin`, or the program itself."""
        places = (home / "bin" / self.program, home / self.program, home)
        return next((path.resolve() for path in places if os.access(path, os.X_OK) and path.is_file()), None)

    def find(self) -> Path | None:
        home = os.environ.get(self.variable) or shutil.which(self.program)
        return self.under(Path(os.path.expanduser(home))) if home else None  # noqa: PTH111 - Path's own may raise.

    def why_absent(self) -> str:
        advice = f"run: export {self.variable}=DIR, where DIR holds bin/{self.program}"
        if home := os.environ.get(self.variable):
            return f"{self.variable} is {home}, which has no bin/{self.program}. To mend that, {advice}"
        return f"it is not installed. {self.source} Then {advice}"


ONNX_MLIR = Install(
    "onnx-mlir",
    "ONNX_MLIR_HOME",
    "It has no package: build it, or work in its makers' container image (github.com/onnx/onnx-mlir).",
    ("ONNX_MLIR_FLAGS", "ONNX_MLIR_LIBRARY_PATH"),
)
