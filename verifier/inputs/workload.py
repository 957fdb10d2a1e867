"""A stream of samples, of which the next may depend on the last one's outputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from opblame.converters.process.tensors import Values

S = TypeVar("S")


@dataclass(frozen=True)
class Workload(Generic[S]):
    samples: Iterable[S]
    following: Callable[[S, Values], S | None] | None = None
    """Makes the next sample of one and its outputs, as in the trips of a loop. None ends that sequence."""

    def run(self, check: Callable[[S], Values | None]) -> None:
        """`check` returns the reference's outputs, so that a fault on one sample does not spoil the next."""
        for first in self.samples:
            sample: S | None = first
            while sample is not None:
                outputs = check(sample)
                sample = self.following(sample, outputs) if self.following and outputs else None
