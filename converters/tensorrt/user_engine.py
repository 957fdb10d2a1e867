"""The target `tensorrt-engine`: runs an engine that the user has built. To load one is to run its code.

Settings: `engine` (its path), `engine_profile` (which of its profiles to use), `plugins` and `host_code`.
"""

import sys
from pathlib import Path

from ..backend import Feeds, Program, RefusedError, Result, Settings, UnavailableError
from ..process import host
from ..process.messages import EngineCommands, EngineInterface
from . import dtypes, engine, library, plans
from .failures import owning_failures
from .messages import join, readable

describe = engine.describe


@owning_failures()
def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    """The model only gives the inputs their names."""
    loaded = _load(settings)
    loaded.start(settings.get("engine_profile", 0))

    @owning_failures()
    def run(feeds: Feeds) -> Result:
        return Result(loaded.run({name: dtypes.convert(feeds[name], kind) for name, kind in loaded.inputs.items()}))

    return run


class Host(host.Host, EngineCommands):
    def __init__(self, folder: Path) -> None:
        super().__init__(sys.modules[__name__], folder)

    @owning_failures()
    def interface(self, settings: Settings) -> EngineInterface:
        loaded = _load(settings)
        trt, own = loaded.library.trt, loaded.engine
        for name in (*loaded.inputs, *loaded.outputs):
            if (layout := own.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
                raise UnavailableError(f"it keeps {name} in the format {layout.name}, and opblame feeds only LINEAR.")
        by_value = [name for name in loaded.inputs if own.is_shape_inference_io(name)]

        def sizes(name: str, index: int) -> list[list[int]]:
            # The bindings take the index first here, whatever they call their arguments.
            ends = own.get_tensor_profile_values(index, name) if name in by_value else None
            return [list(end) for end in ends or own.get_tensor_profile_shape(name, index)]

        profiles = [{name: sizes(name, at) for name in loaded.inputs} for at in range(own.num_optimization_profiles)]
        return {"profiles": profiles, "by_value": by_value, "outputs": list(loaded.outputs)}


def _load(settings: Settings) -> engine.Engine:
    path, here = Path(settings["engine"]), library.load()
    header = plans.read_header(path)
    assert header
    here.load_plugins(settings.get("plugins", ()))
    with path.open("rb") as file:
        file.seek(header.offset)
        plan = file.read()

    def refusal(what: str, errors: list[str]) -> Exception:
        return RefusedError(f"{here.flavour}'s {what} it: {join(map(readable, errors)) or 'it gives no reason.'}")

    try:
        return engine.Engine(here, plan, refusal, bool(settings.get("host_code")))
    except UnavailableError as error:
        raise UnavailableError(
            f"{path.name} was built by {header.builder}. {error} Check it where it was built, or build it here."
        ) from error
