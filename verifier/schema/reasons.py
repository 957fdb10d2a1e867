"""Why something was not compared, why a finding is only a warning, and what cures one. Cheap to import.

Reports hold these codes beside their sentences, so a code is never renamed or removed.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import Literal

from pydantic import BaseModel


class Effect(IntEnum):
    """What a reason does to an obligation. Over several samples, the greatest holds."""

    OPEN = 0
    """It stays open, unless another sample settles it."""
    SETTLED = 1
    """There is nothing more to compare."""
    BLOCKED = 2
    """It stays open, whatever other samples show."""


class Reason(StrEnum):
    NOT_COMPARED = auto()
    EMPTY = auto()
    ONLY_NAN = auto()
    UNTAKEN = auto()
    OWN_JUDGE = auto()
    AFTER_FAULT = auto()
    BEHIND_UNCHECKED = auto()
    BESIDE_RANDOM = auto()
    CHAOTIC = auto()

    UNUSED = auto()
    UNREACHABLE = auto()
    DECLARED_EMPTY = auto()
    RANDOM = auto()
    UNDEFINED = auto()
    FOLDED = auto()
    FULL_PRECISION = auto()
    LEFT_TO_OUTPUTS = auto()
    LEFT_TO_FRAMEWORK = auto()
    WITH_HOLDER = auto()
    ADMISSIBLE = auto()
    AT_FAULT = auto()

    UNAVAILABLE = auto()
    PRECISION = auto()
    NO_REFERENCE = auto()
    REJECTED = auto()
    DISPUTED = auto()
    NOT_EVALUATED = auto()
    ONLY_IN_MODEL = auto()
    FELL_BACK = auto()
    HIDDEN_BY_ERROR = auto()
    OUT_OF_TIME = auto()
    STOPPED = auto()


_REASONS = {
    Reason.NOT_COMPARED: (Effect.OPEN, "nothing compared it"),
    Reason.EMPTY: (Effect.OPEN, "a tensor there is empty, so no value was compared; give inputs that reach it"),
    Reason.ONLY_NAN: (Effect.OPEN, "the reference gives only NaN for it; try other inputs"),
    Reason.UNTAKEN: (Effect.OPEN, "no input takes it, and it can't be checked without one; give inputs that do"),
    Reason.OWN_JUDGE: (Effect.OPEN, "no reference but {} itself can compute it"),
    Reason.AFTER_FAULT: (Effect.OPEN, "its input is NaN or infinite after an earlier fault"),
    Reason.BEHIND_UNCHECKED: (Effect.OPEN, "it depends on an op that was not checked"),
    Reason.BESIDE_RANDOM: (Effect.OPEN, "it could not be told apart from an op whose result is random or undefined"),
    Reason.CHAOTIC: (
        Effect.OPEN,
        "rounding grows in it until any result would agree; give other inputs, such as with fewer trips of a loop",
    ),
    Reason.UNUSED: (Effect.SETTLED, "no output depends on it"),
    Reason.UNREACHABLE: (Effect.SETTLED, "no input of the declared shapes reaches it"),
    Reason.DECLARED_EMPTY: (Effect.SETTLED, "it is empty for every input, so only its shape and type were checked"),
    Reason.RANDOM: (Effect.SETTLED, "it is random or undefined, so only its shape and type were checked"),
    Reason.UNDEFINED: (Effect.SETTLED, "its values are uninitialised, so only its shape and type were checked"),
    Reason.FOLDED: (Effect.SETTLED, "it has no node of its own in the graph that was run"),
    Reason.FULL_PRECISION: (Effect.SETTLED, "it gives nothing in half precision, which could overflow"),
    Reason.LEFT_TO_OUTPUTS: (Effect.SETTLED, "{}, so it was judged by the model's outputs alone"),
    Reason.LEFT_TO_FRAMEWORK: (Effect.SETTLED, "{}"),
    Reason.WITH_HOLDER: (Effect.SETTLED, "it can't be cut out, so it was compared with the node that holds it"),
    Reason.ADMISSIBLE: (Effect.SETTLED, "it differs from the reference in a way that is allowed"),
    Reason.AT_FAULT: (Effect.SETTLED, "it was compared only together with an op that is at fault"),
    Reason.UNAVAILABLE: (Effect.BLOCKED, "{}"),
    Reason.PRECISION: (Effect.BLOCKED, "{}"),
    Reason.NO_REFERENCE: (Effect.BLOCKED, "{}"),
    Reason.REJECTED: (Effect.BLOCKED, "{}"),
    Reason.DISPUTED: (Effect.BLOCKED, "the references disagree about it, and {}"),
    Reason.NOT_EVALUATED: (Effect.BLOCKED, "{}"),
    Reason.ONLY_IN_MODEL: (Effect.BLOCKED, "{} runs it only inside the model"),
    Reason.FELL_BACK: (Effect.BLOCKED, "{}"),
    Reason.HIDDEN_BY_ERROR: (Effect.BLOCKED, "{}, so an error may hide another; mend it and run again"),
    Reason.OUT_OF_TIME: (
        Effect.BLOCKED,
        "the time for searching ran out, so more faults may remain (--search-seconds)",
    ),
    Reason.STOPPED: (Effect.BLOCKED, "all that was left when the run was stopped by {}"),
}


@dataclass(frozen=True)
class Gap:
    """What stands in the place of a comparison that agrees."""

    reason: Reason
    detail: str = ""

    @property
    def effect(self) -> Effect:
        return _REASONS[self.reason][0]

    def __str__(self) -> str:
        return _REASONS[self.reason][1].format(self.detail)


class Caveat(StrEnum):
    """Why a finding is a warning."""

    DISPUTED = auto()
    PROBE = auto()
    TOLERATED = auto()
    ROUNDING = auto()
    FLOAT64 = auto()
    BROADCASTS = auto()
    HARMLESS_LOSS = auto()
    NOISY = auto()
    RUNTIME_WARNING = auto()
    INTERFACE = auto()
    INTERMITTENT = auto()
    STATE = auto()
    SIZE_LIMIT = auto()
    HEADROOM = auto()
    SATURATES = auto()
    RANGE = auto()
    UNCONFIRMED = auto()


class Remedy(BaseModel, frozen=True):
    """A change that was tried, and with which the check passed."""

    action: Literal[
        "disable_optimizers", "optimization_level", "keep_float32", "export_option", "session_option", "compiler_flag"
    ]
    values: tuple[str, ...]
    """The passes, the level, the ONNX nodes, the call to the exporter, a key and its value, or the flag."""

    def __str__(self) -> str:
        match self.action:
            case "disable_optimizers":
                return f"onnxruntime.InferenceSession(..., disabled_optimizers={list(self.values)})"
            case "optimization_level":
                return f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{self.values[0]}"
            case "keep_float32":
                return f"keep these ONNX nodes in float32: {', '.join(self.values)}"
            case "session_option":
                return f"options.add_session_config_entry{self.values}"
            case "compiler_flag":
                return f"compile with {self.values[0]}"
            case "export_option":
                return self.values[0]
