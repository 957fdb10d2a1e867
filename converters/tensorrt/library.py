"""Loads TensorRT, classic or RTX, and owns the one logger that a process can have."""

import ctypes
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..backend import UnavailableError
from .gpu import gpu_name

Listener = Callable[[str, str], None]
"""Takes the name of a severity, such as WARNING, and a message."""

ERRORS = ("INTERNAL_ERROR", "ERROR")


class Library:
    """An imported TensorRT module (`trt`) with its logger and builder."""

    def __init__(self, module: str) -> None:
        self.is_rtx = module == "tensorrt_rtx"
        self.flavour = "TensorRT-RTX" if self.is_rtx else "TensorRT"
        self.package = module.replace("_", "-")
        self._listeners: list[Listener] = []
        self._muted = False
        self._plugins: set[str] = set()
        try:
            self.trt: Any = importlib.import_module(module)
        except ImportError as error:
            raise UnavailableError(
                f"{self.flavour} does not load ({error}). Reinstall it: pip install --force-reinstall {self.package}"
            ) from error
        self.logger = _make_logger(self.trt, self._dispatch)
        try:
            self.builder = self.trt.Builder(self.logger)
        except TypeError as error:  # How the bindings report a null builder.
            raise UnavailableError(
                f"{self.flavour} {self.trt.__version__} does not start: it needs a GPU that it supports and a recent "
                "driver. For one older than 580, install tensorrt-cu12 in place of tensorrt. TensorRT-RTX parses and "
                "builds with no GPU. In a clone, run: pip install '.[tensorrt-rtx]'"
            ) from error
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def versions(self) -> dict[str, str]:
        return {self.package: self.trt.__version__}

    def new_network(self, weakly_typed: bool = False) -> Any:
        """Only classic TensorRT 10 has weak typing, where it is trtexec's default."""
        if weakly_typed and not self.is_rtx and self.trt.__version__.startswith("10."):
            return self.builder.create_network(0)
        return self.builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def kind(self, layer: Any) -> str:
        """A layer's type, such as SHUFFLE. Activation and pooling layers shadow `type` once they are downcast."""
        return str(self.trt.ILayer.type.fget(layer).name)

    def load_plugins(self, paths: Iterable[str]) -> None:
        for path in map(str, paths):
            if path in self._plugins:
                continue
            try:
                plugin = ctypes.CDLL(path)
            except OSError as error:
                raise UnavailableError(f"The TensorRT plugin library {path} does not load: {error}") from error
            # Older libraries register themselves as they load. Newer ones wait to be asked for their creators.
            waits = hasattr(plugin, "getCreators") or hasattr(plugin, "getPluginCreators")
            if waits and not self.builder.get_plugin_registry().load_library(path):
                raise UnavailableError(f"{self.flavour} could not register the plugins in {path}.")
            self._plugins.add(path)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """TensorRT swallows what a logger raises, so a listener's failure is kept and raised at the end."""
        failures: list[Exception] = []

        def careful(severity: str, message: str) -> None:
            try:
                listener(severity, message)
            except Exception as error:
                failures.append(error)

        self._listeners.append(careful)
        try:
            yield
        finally:
            self._listeners.pop()
        if failures:
            raise failures[0]

    @contextmanager
    def recording(self) -> Iterator[list[tuple[str, str]]]:
        """Collects the severity and text of each warning and error."""
        messages: list[tuple[str, str]] = []

        def record(severity: str, message: str) -> None:
            if severity == "WARNING" or severity in ERRORS:
                messages.append((severity, message))

        with self.listening(record):
            yield messages

    @contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def _dispatch(self, severity: str, message: str) -> None:
        if self._muted:
            return
        if self._listeners:
            self._listeners[-1](severity, message)
        if severity == "WARNING" or severity in ERRORS:
            print(f"[{self.flavour}] {severity}: {message}", file=sys.stderr)


def _make_logger(trt: Any, listener: Listener) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            listener(severity.name, message)

    return Logger()


@cache
def load() -> Library:
    """Classic TensorRT where it is installed, unless it has no GPU or does not start, and RTX is installed too."""
    installed = [module for module in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(module)]
    if not installed:
        raise UnavailableError(
            "TensorRT is not installed. In a clone, run pip install '.[tensorrt]' on a machine with a GPU, "
            "or pip install '.[tensorrt-rtx]' on any machine."
        )
    if len(installed) > 1 and gpu_name():
        with suppress(UnavailableError):
            return Library(installed[0])
    return Library(installed[-1])
