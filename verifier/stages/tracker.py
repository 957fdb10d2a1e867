"""Follows a run: what it is doing, how far it has got, where its time goes and what it has found so far."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from opblame.converters.process.stopping import Stop
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.progress import Watcher, title
from opblame.verifier.schema.report import Activity, Timing

SHARES: dict[Activity, float] = {"inputs": 0.1, "data_set": 0.12, "report": 0.97, "reproducers": 0.98}
"""Of a typical run, where these begin. The samples lie between."""
FIRST_SAMPLE, LAST_SAMPLE = 0.15, 0.9
STEP = 0.25
"""How much of what is left of a sample each step is taken to be."""


class Tracker:
    """Only the run's own thread calls it. Children work side by side, so the time is that which the run waited."""

    def __init__(
        self, stop: Stop, progress: Callable[[str], None] | None = None, watcher: Watcher | None = None
    ) -> None:
        """`progress` is told of each stage once."""
        self.stop, self._progress, self._watcher = stop, progress or (lambda _: None), watcher or Watcher()
        self.builder: ReportBuilder | None = None
        self.sample = ""
        self._started = self._since = time.monotonic()
        self._seconds: defaultdict[tuple[Activity, str], float] = defaultdict(float)
        self._doing: tuple[Activity, str] = ("load", "")
        self._under: Activity | None = None
        self._told: set[object] = set()
        self._seen: set[Finding] = set()
        self._share, self._sample_end, self._samples_left = 0.0, FIRST_SAMPLE, 1.0

    def enter(self, activity: Activity, target: str = "", text: str = "") -> None:
        """Raises Stopped."""
        self._switch((self._under or activity, target))
        if (stage := (self._under, "") if self._under else (activity, target)) not in self._told:
            self._told.add(stage)
            self._progress(text if activity == "load" and text else title(*stage))
        self._share = max(self._share + STEP * (self._sample_end - self._share), self._share, SHARES.get(activity, 0))
        self.note(text or title(activity, target) + (f", with {self.sample}" if self.sample else ""))

    def note(self, text: str) -> None:
        """A step within the stage. Raises Stopped."""
        self.announce()
        self._watcher.step(text, self._share)
        self.stop.check()

    def expect(self, samples: float) -> None:
        self._samples_left = samples

    def begin_sample(self, name: str, weight: float) -> None:
        """More may come than were expected, and so none takes all that is left."""
        self.sample, self._share = name, max(self._share, self._sample_end)
        self._sample_end = self._share + (LAST_SAMPLE - self._share) * min(
            weight / max(self._samples_left, weight), 0.8
        )
        self._samples_left -= weight

    @contextmanager
    def under(self, activity: Activity | None) -> Iterator[None]:
        """All the work inside counts as this."""
        outer, self._under = self._under, self._under or activity
        try:
            yield
        finally:
            self._under = outer

    def announce(self) -> None:
        for target, finding in self._news():
            assert self.builder
            nodes = self.builder.own(finding.nodes) or (finding.nodes, finding.kind, finding.requirement)
            key = target, finding.caveat, nodes if finding.topic is None else finding.topic
            if key not in self._told:
                self._told.add(key)
                self._watcher.finding(self.builder.finding(target, finding))

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def timings(self) -> list[Timing]:
        self._switch(self._doing)
        rows = ((*key, round(seconds, 2)) for key, seconds in self._seconds.items())
        return [Timing(stage=stage, target=target, seconds=seconds) for stage, target, seconds in rows if seconds]

    def _news(self) -> Iterable[tuple[str, Finding]]:
        """Without those that a later step may well take back."""
        if not self.builder:
            return []
        early = [
            (each.name, finding) for each in self.builder.stages if each.under_way for finding in each.under_way.sure()
        ]
        entered = {finding for each in self.builder.stages for finding in each.findings}
        reported = self.builder.findings() if entered - self._seen else []
        news = [(target, each) for target, each in (*reported, *early) if each not in self._seen and not each.forced]
        self._seen |= entered | {finding for _, finding in early}
        return news

    def _switch(self, doing: tuple[Activity, str]) -> None:
        now = time.monotonic()
        self._seconds[self._doing] += now - self._since
        self._doing, self._since = doing, now
