"""Models: the runs of one project, repository and name. Each has a present state on every target that it was run on.

The state comes from the model's latest run there that counts. Those on the default branch count; if it has none, those
with no branch do. A repeat of a run stands where that run stood, so an old commit can't bring its errors back. If a
later run that counts ended with no report, the state can't be better than `incomplete`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Select, case, delete, exists, func, select, true, tuple_
from sqlalchemy.orm import Session

from opblame.store.access import Caller
from opblame.store.errors import NotFoundError
from opblame.store.runs import results
from opblame.store.runs.results import WORST_FIRST, Judged
from opblame.store.runs.tables import (
    DEFAULT_BRANCH,
    NO_BRANCH,
    FindingRow,
    Model,
    ModelState,
    Run,
    TargetRow,
    is_waived,
    model_id,
)
from opblame.store.tables import insert_into, key_text, now
from opblame.verifier.schema.report import ONNX, Report

RETIRED = "retired"
OUTPUTS_KEPT = 20
ORDER = TargetRow.as_of, TargetRow.created_at


@dataclass(frozen=True)
class Point:
    """A run in a model's history."""

    run: str
    commit: str | None
    at: datetime


@dataclass(frozen=True)
class State:
    target: str
    precision: str
    judged: Judged
    latest: Point
    since: Point
    """The first of the unbroken row of runs that have this verdict."""
    unverified: Point | None
    """A later run that ended with no report."""
    behind: bool
    """Whether the model has changed since, in runs on other targets or at other precisions."""


@dataclass
class Standing:
    model: Model
    states: list[State] = field(default_factory=list)

    @property
    def result(self) -> results.Result | None:
        return Judged.together([state.judged for state in self.states]).result if self.states else None


def register(session: Session, run: Run) -> None:
    run.model_id = model_id(run.project, run.repository, run.name)
    identity = {"id": run.model_id, "project": run.project, "repository": run.repository, "name": run.name}
    session.execute(insert_into(session, Model).values(identity).on_conflict_do_nothing())


def rows(run: Run, report: Report) -> list[dict[str, object]]:
    """A run's `TargetRow`s."""
    of_run = {key: getattr(run, key) for key in ("model_id", "precision", "tier", "as_of", "created_at")}
    failing = {finding.target for finding in report.findings if finding.severity == "error"}
    found = dict.fromkeys(failing, ("fail", False))
    found |= {each.name: (each.verdict, bool(each.not_checked)) for each in report.targets}
    means: dict[str, dict[str, dict[str, object]]] = {name: {} for name in found}
    for row in report.metrics:
        outputs = means.get(row.target, {})
        if row.output in outputs or len(outputs) < OUTPUTS_KEPT:
            outputs.setdefault(row.output, {})[row.metric] = row.mean
    return [
        of_run | {"target": name, "verdict": verdict, "has_gaps": gaps, "metrics": means[name]}
        for name, (verdict, gaps) in found.items()
    ]


def refresh(session: Session, key: str) -> None:
    """Work out the model's state anew. A run that counts brings a retired model back, without its earlier targets."""
    model = session.get_one(Model, key, with_for_update={"key_share": True}, populate_existing=True)
    session.execute(delete(ModelState).filter_by(model_id=key))
    counting = counting_rows(session, model)
    for precision, target in session.execute(
        select(TargetRow.precision, TargetRow.target).where(*counting).distinct()
    ).all():
        at_precision = select(TargetRow.run_id, TargetRow.verdict, *ORDER).where(
            *counting, TargetRow.precision == precision
        )
        here = at_precision.where(TargetRow.target == target).limit(1)
        newest = here.order_by(*(column.desc() for column in ORDER))
        latest = session.execute(newest).one()
        # The conversion is no target that one asks for, so a later run without one has none that could be wrong.
        if target == ONNX and session.execute(at_precision.where(tuple_(*ORDER) > tuple(latest[2:])).limit(1)).first():
            continue
        other = session.execute(newest.where(TargetRow.verdict != latest.verdict)).first()
        since = session.execute(
            here.where(tuple_(*ORDER) > tuple(other[2:]) if other else true()).order_by(*ORDER)
        ).first()
        runs = {"run_id": latest.run_id, "since_id": (since or latest).run_id}
        error_id = _left_unverified(session, key, session.get_one(Run, latest.run_id), target)
        session.add(ModelState(model_id=key, precision=precision, target=target, error_id=error_id, **runs))
    session.flush()
    model.retired = bool(model.retired_at) and not session.scalar(select(exists().where(ModelState.model_id == key)))


def _left_unverified(session: Session, key: str, latest: Run, target: str) -> str | None:
    """The last run since `latest` that was to check something else on the target, and ended with no report."""
    broken = select(Run.id, Run.options).filter_by(model_id=key, status="error", precision=latest.precision)
    broken = broken.where(
        Run.tier.in_(range(latest.tier, DEFAULT_BRANCH + 1)),
        tuple_(Run.as_of, Run.created_at) > (latest.as_of, latest.created_at),
        Run.request_digest != latest.request_digest,
    )
    for run_id, options in session.execute(broken.order_by(Run.as_of.desc(), Run.created_at.desc())):
        if not options.get("targets") or target in (ONNX, *options["targets"]):
            return str(run_id)
    return None


def counting_rows(session: Session, model: Model, ever: bool = False) -> list[ColumnElement[bool]]:
    """With `ever`, those from before the model was retired too."""
    own = TargetRow.model_id == model.id
    tier = session.scalar(select(func.max(TargetRow.tier)).where(own)) or NO_BRANCH
    recent = TargetRow.as_of > model.retired_at if model.retired_at and not ever else true()
    return [own, TargetRow.tier == tier, recent]


def set_retired(session: Session, model: Model, retired: bool) -> None:
    model.retired_at = now() if retired else None
    session.flush()
    refresh(session, model.id)


def one(session: Session, caller: Caller, key: str) -> Model:
    if not (found := session.scalar(select(Model).where(caller.sees(Model.project), Model.id == key))):
        raise NotFoundError("There is no such model. Its last run may have been deleted.")
    return found


def _current(caller: Caller, *wanted: ColumnElement[bool]) -> Select[str, Any]:
    """Each state's result, as `Judged.of` has it."""
    same = (TargetRow.run_id == ModelState.run_id) & (TargetRow.target == ModelState.target)
    of_state = FindingRow.run_id == ModelState.run_id, FindingRow.target == ModelState.target
    is_open = exists().where(*of_state, FindingRow.severity == "error", ~is_waived(ModelState.model_id))
    result = case(
        ((TargetRow.verdict == "fail") & is_open, "fail"),
        (ModelState.error_id.is_not(None), "incomplete"),
        (TargetRow.verdict != "fail", TargetRow.verdict),
        (TargetRow.has_gaps, "incomplete"),
        else_="accepted",
    )
    query = select(ModelState.model_id, result.label("result")).join(Model).join(TargetRow, same)
    return query.where(caller.sees(Model.project), *wanted)


def _results(session: Session, caller: Caller, *wanted: ColumnElement[bool]) -> dict[str, results.Result]:
    """The worst of each model's states."""
    found = [(key, result) for key, result in session.connection().execute(_current(caller, *wanted))]
    return dict(sorted(found, key=lambda row: -WORST_FIRST.index(row[1])))


def ranked(session: Session, caller: Caller, project: str | None, name: str | None) -> list[tuple[str, str]]:
    """Each model's id, with its result, `retired` or nothing. The worst come first. `name` is a part of the name."""
    wanted = [Model.project == project if project else true()]
    wanted += [Model.name.icontains(key_text(name), autoescape=True) if name else true()]
    worst, order = _results(session, caller, *wanted), [*WORST_FIRST, "", RETIRED]
    query = select(Model.id, Model.name, Model.retired).where(caller.sees(Model.project), *wanted)
    found = [
        (order.index(RETIRED if retired else worst.get(key, "")), model, key)
        for key, model, retired in session.connection().execute(query)
    ]
    return [(key, order[place]) for place, _, key in sorted(found)]


def count_results(session: Session, caller: Caller, project: str | None, **wanted: str | None) -> Counter[str]:
    """How many models have each result, on the target and at the precision `wanted`."""
    chosen = [getattr(ModelState, name) == value for name, value in wanted.items() if value]
    return Counter(_results(session, caller, Model.project == project if project else true(), *chosen).values())


def standings(session: Session, caller: Caller, keys: Sequence[str]) -> list[Standing]:
    """In the order of `keys`."""
    chosen = caller.sees(Model.project), Model.id.in_(keys)
    found = {model.id: Standing(model) for model in session.scalars(select(Model).where(*chosen))}
    query = _current(caller, *chosen).add_columns(*ModelState.__table__.columns[1:])
    states = session.execute(query.order_by(ModelState.target, ModelState.precision)).all()
    counts = results.error_counts(session, {row.run_id for row in states})
    ids = {each for row in states for each in (row.run_id, row.since_id, row.error_id) if each}
    version = func.coalesce(Run.commit, Run.model_sha256).label("version")
    query = select(Run.id, Run.commit, Run.created_at, Run.as_of, version).where(Run.id.in_(ids))
    runs = {row.id: row for row in session.execute(query)}
    points = {key: Point(*row[:3]) for key, row in runs.items()}
    # A run may have been deleted meanwhile.
    states = [row for row in states if row.model_id in found and points.keys() >= {row.run_id, row.since_id}]
    newest = {row.model_id: runs[row.run_id].version for row in sorted(states, key=lambda row: runs[row.run_id].as_of)}
    for row in states:
        judged = Judged(row.result, *counts.get((row.run_id, row.target), ()))
        course = points[row.run_id], points[row.since_id], points.get(row.error_id)
        behind = runs[row.run_id].version != newest[row.model_id]
        found[row.model_id].states.append(State(row.target, row.precision, judged, *course, behind))
    return [found[key] for key in keys if key in found]


def history(session: Session, model: Model, state: State, most: int) -> Sequence[tuple[Point, TargetRow]]:
    """The latest runs that count on one target, oldest first."""
    here = TargetRow.precision == state.precision, TargetRow.target == state.target
    query = select(TargetRow, Run.commit).join(Run, Run.id == TargetRow.run_id)
    query = query.where(*counting_rows(session, model, ever=True), *here).order_by(*(each.desc() for each in ORDER))
    found = [(Point(row.run_id, commit, row.created_at), row) for row, commit in session.execute(query.limit(most))]
    return found[::-1]


def standing(session: Session, caller: Caller, key: str) -> Standing:
    return next(iter(standings(session, caller, [key])), None) or Standing(one(session, caller, key))
