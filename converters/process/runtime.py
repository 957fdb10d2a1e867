"""The one interface to all runtimes that can run an ONNX file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.host import RUNNING
from opblame.converters.process.launching import Spares
from opblame.converters.process.messages import PluginCommands, RuntimeCommands
from opblame.converters.process.parent import START_SECONDS, Child, Confine, CrashError, OutgrownError
from opblame.converters.process.stopping import Stop
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.specs import Spec, as_described
from opblame.converters.toolchains import Toolchain


@dataclass
class Run:
    """What a runtime computed. The fields are those of `backend.Result`."""

    outputs: Values
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    layers: dict[str, list[str]] = field(default_factory=dict)
    unavailable: str = ""
    fallbacks: dict[str, str] = field(default_factory=dict)
    narrowed: dict[str, str] = field(default_factory=dict)
    renamed: list[tuple[str, str]] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    unfit: list[tuple[str, str, str]] = field(default_factory=list)
    helpers: list[str] = field(default_factory=list)
    """The nodes outside a piece of a program that were compiled with it, since they compute its sizes."""
    outgrown: bool = False
    """It is `unavailable` since it took more memory than was allowed."""

    def why_missing(self, name: str) -> str:
        return self.skipped.get(name) or self.unavailable or "the runtime gave no tensor for it"


@dataclass
class Failure:
    phase: Literal["build", "run", "crash", "hang", "reject"]
    """`reject` is for a result that a reference skipped, having failed at it."""
    message: str
    nodes: dict[str, str] = field(default_factory=dict)
    built: bool = False


Outcome = Run | Failure


class Runtime:
    def __init__(
        self,
        spec: Spec,
        folder: Path,
        verbose: bool = False,
        settings: Settings | None = None,
        toolchain: Toolchain | None = None,
        confine: Confine | None = None,
        stop: Stop | None = None,
        spares: Spares | None = None,
        suffix: str = "",
    ) -> None:
        """The `suffix` tells its child's folder from that of another child of the same runtime."""
        self.spec = spec
        self.toolchain = toolchain
        self.settings = {**spec.settings, **(settings or {})}
        own = folder / (self.sibling(spec.name) + suffix)
        self.child = Child(spec.module, own, verbose, confine, toolchain, stop, spares)
        self.builds = 0
        self._holds_builds = False
        if spec.plugin:
            with suppress(UnavailableError, CrashError):  # The first run meets the same, and reports it.
                traits = self.child.ask(PluginCommands, START_SECONDS).traits()
                self.spec = as_described(spec, traits["gpu"], traits["built_on"], traits["containers"])
        self.child.reusable = not self.spec.gpu

    def sibling(self, name: str) -> str:
        """The name of another runtime in this one's environment."""
        return f"{name}@{self.toolchain.name}" if self.toolchain else name

    def run(
        self,
        model: Path,
        feeds: Mapping[str, Tensor],
        seconds: float,
        weight_bytes: int,
        keep: bool,
        settings: Settings,
        memory: int | None = None,
        turns: Sequence[Values] = ({},),
        due: Mapping[str, Tensor] | None = None,
    ) -> Outcome:
        """Build a model, and run it with the changed feeds of each turn. With `keep`, the build may serve again.

        An output that is `due` to the bit comes back as that very tensor, which spares writing and reading it.
        """
        due = {} if self.spec.runs_code or self.spec.plugin else due or {}  # Only our own code is taken at its word.
        held = next((tensor.layout for tensor in feeds.values() if tensor.layout), None)
        if held and not (self.spec.containers or self.spec.plugin):
            kind = "empty optional" if held.kind == "none" else held.kind
            return Failure("build", f"it takes no {kind} as an input, only tensors")
        try:
            reply = self.child.ask(RuntimeCommands, seconds, memory).run(
                model=str(model),
                feeds=tensors.to_json(feeds),
                settings={**self.settings, **settings},
                weight_bytes=weight_bytes,
                keep=keep,
                turns=list(map(tensors.to_json, turns)),
                due=tensors.to_json(due),
            )
        except CrashError as error:
            self.builds += 1
            marker = self.child.folder / RUNNING
            doing = "running" if marker.exists() and marker.stat().st_size else "building"
            return Failure("hang" if error.hung else "crash", f"{error} while {doing} it", built=doing == "running")
        except UnavailableError as error:
            if self.spec.gpu:
                self.child.restart()
                if self._holds_builds:  # They may be what fills the GPU's memory.
                    self._holds_builds = False
                    return self.run(model, feeds, seconds, weight_bytes, keep, settings, memory, turns, due)
            why = f"{self.spec.title} could not be run: {error}"
            return Run({}, unavailable=why, outgrown=isinstance(error, OutgrownError))
        self.builds += reply["built"]
        if "failed" in reply:
            # A refused build is too common to pay for a new process, unless the driver says that one is needed.
            if reply["spoilt"] or (self.spec.gpu and reply["failed"] == "run"):
                self.child.restart()
            phase = "crash" if reply["crashed"] else reply["failed"]
            return Failure(phase, reply["message"], reply["nodes"], built=reply["failed"] == "run")
        self._holds_builds |= keep
        outputs = tensors.from_json(reply["outputs"], owned_in=self.child.folder)
        outputs |= {name: due[name] for name in reply["as_due"]}
        return Run(
            outputs,
            reply["skipped"],
            [(node, text) for node, text in reply["warnings"]],
            reply["layers"],
            fallbacks=reply["fallbacks"],
            narrowed=reply["narrowed"],
            renamed=[(node, text) for node, text in reply["renamed"]],
            rejected=reply["rejected"],
            unfit=[(end, node, text) for end, node, text in reply["unfit"]],
        )
