"""Has Torch-TensorRT compile and run a program, or pieces of it, in its confined child."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.parent import START_SECONDS, Child, CrashError
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.converters.specs import GPU_PATIENCE
from opblame.converters.torch_trt import custom
from opblame.converters.torch_trt.messages import (
    AT_WORK,
    CompilerCommands,
    ModeEntry,
    Outcomes,
    PieceEntry,
    PieceOutcome,
    Reproducer,
    Work,
)
from opblame.verifier.execution import runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Graph, Node, Piece

SLICE_BYTES = 2**28
SLICE_NODES = 500
PATIENCE = 3
"""Times that of an ONNX runtime, since PyTorch first traces what it is given."""


class AtenRunner:
    """Each method raises UnavailableError where the child can't do its work at all."""

    def __init__(self, space: Workspace, target: str, graph: Graph) -> None:
        assert graph.path
        self.space, self.graph, self._path = space, graph, graph.path
        self.child: Child = space.program_child(target)
        self._settings = {**space.settings, "converters": custom.converters()}
        self.gpu = False
        self.builds = 0
        self._refusal: Failure | None = None
        """Of the untouched program. Only the builder may decide otherwise for other inputs."""

    def open_gpu(self) -> None:
        self.child.versions |= self.child.ask(CompilerCommands, START_SECONDS).open_device("cuda", self.tf32)
        self.gpu = True

    def whole(self, values: Values, build: bool) -> Outcome:
        """`build` is False to leave out NVIDIA's builder, which only a GPU can't do without."""
        if self._refusal and not (build and self._refusal.phase == "build"):
            return self._refusal
        outcome = self._whole(self._reads([], values), build)
        if build and isinstance(outcome, Failure) and not outcome.built:
            self._refusal = outcome
        return outcome

    def _whole(self, feeds: Values, build: bool) -> Outcome:
        seconds = self._patience(len(self.graph.nodes), feeds)
        try:
            return self._outcomes(
                self._host(seconds).whole(str(self._path), tensors.to_json(feeds), self._mode(build))
            )[0][0]
        except CrashError as error:
            return self._crash(error)[1]

    def alone(self, piece: Piece, values: Values, build: bool, gpu: bool = True) -> Outcome:
        """Through the whole of Torch-TensorRT's pipeline, as a program of its own."""
        try:
            return self._pieces([piece], values, self._mode(build, gpu), apart=False)[0][0]
        except CrashError as error:
            return self._crash(error)[1]

    def together(self, pieces: Sequence[Piece], values: Values, build: bool) -> dict[Piece, Outcome]:
        """Faster than each alone. One that fails, crashes or hangs does not keep the others from being run."""
        outcomes: dict[Piece, Outcome] = {}
        pending = [(part, False) for part in _slices(pieces, values)]
        while pending:
            part, apart = pending.pop()
            if len(part) == 1:
                outcomes[part[0]] = self.alone(part[0], values, build)
                continue
            halves = [(part[: len(part) // 2], apart), (part[len(part) // 2 :], apart)]
            try:
                results = self._pieces(part, values, self._mode(build), apart)
            except CrashError as error:
                suspects, failure = self._crash(error)
                suspects = [at for at in suspects if part[at].nodes[-1].name in failure.nodes] or suspects
                if len(suspects) == 1:
                    outcomes[part[suspects[0]]] = failure
                    pending.append(([piece for piece in part if piece not in outcomes], apart))
                else:
                    pending += halves if apart else [(part, True)]
                continue
            done = {piece: outcome for piece, (outcome, settled) in zip(part, results, strict=True) if settled}
            outcomes |= done
            if rest := [piece for piece in part if piece not in done]:
                pending += [(rest, apart)] if done else halves
        return outcomes

    def eager(
        self, piece: Piece, values: Values, shakes: Mapping[str, Sequence[float]], seed: int = 0, sign: int = 0
    ) -> Values | None:
        """What the toolchain's PyTorch makes of a piece, with noise on the nodes in `shakes`. None if it fails."""
        reads = self._reads([piece], values)
        try:
            host = self._host(self._patience(len(piece.nodes), reads))
            reply = host.eager(str(self._path), _spelled(piece), tensors.to_json(reads), dict(shakes), seed, sign)
        except CrashError:
            return None
        return None if reply is None else tensors.from_json(reply, owned_in=self.child.folder)

    def ambiguity(self, node: Node, values: Values, actual: Values) -> dict[str, Array] | None:
        """The elements of a node's results that are undefined. Empty if `actual` breaks ties otherwise; else None."""
        reads = tensors.to_json({name: values[name] for name in node.inputs if name in values})
        try:
            reply = self._host(START_SECONDS).ambiguity(str(self._path), node.name, reads, tensors.to_json(actual))
        except CrashError:
            return None
        masks = None if reply is None else tensors.from_json(reply, owned_in=self.child.folder)
        return None if masks is None else {name: mask.array() for name, mask in masks.items()}

    def save_excerpt(self, piece: Piece | None, values: Values, folder: Path) -> Reproducer | None:
        """A piece as a program, or with none the untouched one, with its inputs and outputs."""
        try:
            spelled = _spelled(piece) if piece else None
            made = self._host(START_SECONDS).reproducer(str(self._path), spelled, tensors.to_json(values))
        except (CrashError, UnavailableError):
            return None
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("model.pt2", "inputs.npz", "expected.npz"):
            if not (path := Path(made["folder"], name).resolve()).is_relative_to(self.child.folder):
                raise ValueError(f"a child process named a file outside its folder: {path}")
            shutil.move(path, folder / name)
        return made

    @property
    def tf32(self) -> bool:
        return bool(self.space.settings.get("tf32"))

    def _mode(self, build: bool, gpu: bool = True) -> ModeEntry:
        return {"gpu": gpu and self.gpu, "build": build or (gpu and self.gpu), "tf32": self.tf32}

    def _pieces(
        self, pieces: Sequence[Piece], values: Values, mode: ModeEntry, apart: bool
    ) -> list[tuple[Outcome, bool]]:
        reads = self._reads(pieces, values)
        seconds = self._patience(sum(len(piece.nodes) for piece in pieces) * (10 if apart else 1), reads)
        spelled = [_spelled(piece) for piece in pieces]
        return self._outcomes(self._host(seconds).pieces(str(self._path), spelled, tensors.to_json(reads), mode, apart))

    def _outcomes(self, reply: Outcomes) -> list[tuple[Outcome, bool]]:
        """Each with whether it is that piece's own, and not one of its company."""
        self.builds += reply["builds"]
        if not reply["usable"]:  # After a failed assertion in a kernel, every later CUDA call of the process fails.
            self.child.restart()
        entries = reply["outcomes"]
        # One call writes one file, which must have one owner.
        ran = {at: entry["values"] for at, entry in enumerate(entries) if "values" in entry}
        every = {f"{at} {name}": each for at, values in ran.items() for name, each in values.items()}
        taken = tensors.from_json(every, owned_in=self.child.folder)

        def outcome(at: int, entry: PieceOutcome) -> Outcome:
            if "failed" in entry:
                named = {entry["node"]: entry["message"]} if entry["node"] else {}
                return Failure(entry["failed"], entry["message"], named, built=entry["failed"] == "run")
            if "unavailable" in entry:
                return Run({}, unavailable=entry["unavailable"])
            if "again" in entry:
                return Run({})
            return Run(
                {name: taken[f"{at} {name}"] for name in entry["values"]},
                warnings=[(node, text) for node, text in entry["warnings"]],
                layers=entry["layers"],
                fallbacks=entry["fallbacks"],
                helpers=entry.get("helpers", []),
            )

        return [(outcome(at, entry), "again" not in entry) for at, entry in enumerate(entries)]

    def _host(self, seconds: float) -> CompilerCommands:
        """The child may be a new one, and the time that it takes to get ready is not to count as a hang."""
        try:
            self.child.ask(CompilerCommands, START_SECONDS).load(str(self._path), self._settings)
            if self.gpu:
                self.open_gpu()
        except CrashError as error:
            raise UnavailableError(f"it {error} while loading the program") from None
        return self.child.ask(CompilerCommands, seconds)

    def _crash(self, error: CrashError) -> tuple[list[int], Failure]:
        """The positions of the pieces that the child was at."""
        self.builds += 1
        try:
            work: Work = json.loads((self.child.folder / AT_WORK).read_text())
        except (OSError, ValueError):
            work = [], "build", ""
        suspects, phase, node = work
        message = f"{error} while {'running' if phase == 'run' else 'compiling'} it"
        return suspects, Failure(
            "hang" if error.hung else "crash", message, {node: message} if node else {}, built=phase == "run"
        )

    def _reads(self, pieces: Sequence[Piece], values: Values) -> Values:
        """The program's inputs, which tell its sizes, and what the pieces and the arithmetic on their sizes read."""
        names = {value.name for value in self.graph.inputs}
        pending = [name for piece in pieces for node in piece.nodes for name in node.inputs]
        while pending:
            if (name := pending.pop()) not in names and name in values:
                names.add(name)
                if not values[name].shape and (maker := self.graph.producer.get(name)):
                    pending += maker.inputs
        return {name: values[name] for name in names}

    def _patience(self, nodes: int, reads: Values) -> float:
        megabytes = (self._path.stat().st_size + sum(tensor.nbytes for tensor in reads.values())) / 2**20
        seconds = PATIENCE * (runner.PATIENCE_SECONDS + 0.2 * nodes + megabytes)
        return seconds * (GPU_PATIENCE if self.gpu else 1)


def _spelled(piece: Piece) -> PieceEntry:
    return [node.name for node in piece.nodes], list(piece.outputs)


def _slices(pieces: Sequence[Piece], values: Values) -> Iterator[list[Piece]]:
    part: list[Piece] = []
    size = 0
    for piece in pieces:
        own = sum(values[name].nbytes for name in (*piece.inputs, *piece.outputs) if name in values)
        if part and (size + own > SLICE_BYTES or len(part) == SLICE_NODES):
            yield part
            part, size = [], 0
        part.append(piece)
        size += own
    if part:
        yield part
