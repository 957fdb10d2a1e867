"""Children that outlive a test, as those of one command outlive a model. Starting them is most of a small run."""

import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from opblame.converters.process.launching import Spares


class AcrossTests(Spares):
    def are_alike(self, one, other):
        return replace(one, environment=lasting(one)) == replace(other, environment=lasting(other))


def lasting(launch):
    """Tests steer opblame and the GPU's stand-in by variables that the CPU runtimes never read."""
    is_plain = launch.folder.name in ("onnxruntime", "onnxruntime-plain", "onnx-reference", "openvino")
    passing = ("PYTEST_CURRENT_TEST", *(("STAND_IN", "XDG_CACHE_HOME", "HF_HUB", "OPBLAME_") if is_plain else ()))
    return {name: value for name, value in launch.environment.items() if not name.startswith(passing)}


class Lender(ExitStack):
    def __init__(self):
        super().__init__()
        self.free, self.place = [], tempfile.gettempdir()

    @contextmanager
    def lend(self):
        """A test that moves the temporary folder wants to see what is left in it."""
        if tempfile.gettempdir() != self.place:
            with Spares() as spares:
                yield spares
            return
        try:
            spares = self.free.pop()
        except IndexError:
            spares = self.enter_context(AcrossTests())
        try:
            yield spares
        finally:
            self.free.append(spares)
