"""Which targets this machine can run, and on which runtime."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from opblame.converters import specs, toolchains
from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.process.messages import DeviceCommands
from opblame.converters.process.parent import START_SECONDS, Confine, CrashError
from opblame.converters.tensorrt.gpu import has_gpu
from opblame.converters.toolchains import Toolchain, ToolchainError
from opblame.verifier.execution.self_check import SelfCheck
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options, Target, base_of

SURVEYED_AT_ONCE = 6


@dataclass(frozen=True)
class TargetState:
    name: Target
    versions: dict[str, str] = field(default_factory=dict)
    problem: str = ""
    """Why it can't run here, and what to do about it."""
    self_check: str = ""
    """The key of the one that it has passed, where it needs a GPU."""


def survey(gpu: bool = True, confine: Confine | None = None, fresh: bool = False) -> list[TargetState]:
    """Every target of this machine and its toolchains. Without `gpu`, those that need one are not even started.

    With `fresh`, each repeats a self-check that it has passed before.
    """

    def state(name: Target) -> TargetState:
        if specs.declared(name).gpu and not gpu:
            return TargetState(name, problem="it has no GPU of its own.")
        with Workspace(runtime_settings(Options()), confine=confine) as space:
            return state_of(space, name, fresh)

    names = {name: _in_full(name) for name in available()}
    distinct = list(dict.fromkeys(names.values()))
    with ThreadPoolExecutor(SURVEYED_AT_ONCE) as threads:
        states = dict(zip(distinct, threads.map(state, distinct), strict=True))
    return [replace(states[full], name=name) for name, full in names.items()]


def _in_full(name: Target) -> Target:
    """With its toolchain, where a bare name stands for the only one that has the target."""
    with suppress(ToolchainError):
        if toolchain := specs.locate(name)[1]:
            return f"{base_of(name)}@{toolchain.name}"
    return name


def available() -> list[Target]:
    try:
        return specs.available()
    except ToolchainError as error:
        raise InputError(str(error)) from None


def state_of(space: Workspace, name: Target, fresh: bool = False) -> TargetState:
    if problem := not_installed(name):
        return TargetState(name, problem=problem)
    try:
        child = space.child_of(name)
        child.describe()
        versions = child.labelled_versions()
        if (spec := specs.declared(name)).takes == "program" and spec.gpu:
            versions |= child.ask(DeviceCommands, START_SECONDS).open_device("cuda", False)
    except (UnavailableError, CrashError) as error:
        return TargetState(name, problem=str(error))
    if not spec.gpu:
        return TargetState(name, versions)
    check = SelfCheck(space, name, versions)
    problem = check.problem(fresh)
    return TargetState(name, versions, problem, "" if problem else check.key)


def why_only_simulated(space: Workspace, options: Options, name: Target) -> str:
    """Where the default fell back to this target though there is a GPU, whose owner expects an engine to be run."""
    real = next((spec.name for spec in specs.SPECS.values() if spec.twin == name), "")
    return state_of(space, real).problem if real and not options.targets and has_gpu() else ""


def not_installed(name: Target) -> str:
    """Why the target can't even be started, and what to do about it."""
    if specs.declared(name).eager and "@" in name:
        return "it runs in the model's own PyTorch. Choose that with --source-toolchain."
    try:
        reference_only = specs.locate(name)[0].reference_only or base_of(name) == specs.USER_ENGINE
    except ToolchainError as error:
        return str(error)
    return specs.no_such_target(name, available()) if reference_only else ""


def check(names: Iterable[Target]) -> None:
    for name in names:
        if problem := not_installed(name):
            raise InputError(f"Can't run the target {name}: {problem}")


def toolchain_with(modules: Sequence[str], named: str, what: str, requirement: str) -> Toolchain | None:
    """Where a model's own framework runs; None is here. `what` begins a sentence, as `model.json needs Paddle`."""
    install = f"Run: opblame toolchain add {modules[0]} {requirement}"
    try:
        return toolchains.having(modules, named, install, "--source-toolchain ")
    except ToolchainError as error:
        raise InputError(f"{what}, but {error}") from None


def choose(space: Workspace, options: Options, is_program: bool, has_engine: bool = False) -> list[Target]:
    """The targets asked for, or the default ones. With an engine of the user's, there are none by default."""
    check(options.targets)
    for name in options.targets:
        if specs.declared(name).takes == "program" and not is_program:
            raise InputError(f"The target {name} runs exported PyTorch programs. Give a .pt2 file, or another target.")
    if options.targets or has_engine:
        return list(dict.fromkeys(options.targets))
    if not specs.SPECS["tensorrt"].installed:
        return ["onnxruntime"]
    return [
        "onnxruntime",
        "tensorrt" if has_gpu() and not state_of(space, "tensorrt").problem else "tensorrt-network",
    ]


def runtime_settings(options: Options) -> Settings:
    plugins = os.environ.get("OPBLAME_TENSORRT_PLUGINS", "").split(os.pathsep)
    cache = os.environ.get("OPBLAME_TENSORRT_TIMING_CACHE")
    return {
        "tf32": options.precision == "tf32",
        "plugins": [os.path.abspath(path) for path in plugins if path],  # noqa: PTH100
        "timing_cache": cache and os.path.abspath(cache),  # noqa: PTH100
    }
