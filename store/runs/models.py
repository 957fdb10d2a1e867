"""Models: the runs of one project, repository and name. Each has a present state on every target that it was run on.

The state comes from the model's latest run there that counts. Those on the default branch count; if it has none, those
with no branch do. A repeat of a run stands where that run stood, so an old commit can't bring its errors back.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import ColumnElement, delete, exists, func, select, true, tuple_
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from opblame.store.access import Caller
from opblame.store.errors import NotFoundError
from opblame.store.runs import results
from opblame.store.runs.results import WORST_FIRST, Judged
from opblame.store.runs.tables import FindingRow, Model, ModelState, Run, TargetRow, is_waived, model_id
from opblame.store.tables import key_text, now
from opblame.verifier.schema.report import ONNX, Report

ASIDE, NO_BRANCH, DEFAULT_BRANCH = range(3)
USUAL_DEFAULTS = ("main", "master")
"""Taken for the default branch of a run that names none."""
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


@dataclass
class Standing:
    model: Model
    states: list[State] = field(default_factory=list)

    @property
    def result(self) -> results.Result | None:
        return Judged.together([state.judged for state in self.states]).result if self.states else None


def register(session: Session, run: Run) -> None:
    run.model_id = model_id(run.project, run.repository, run.name)
    insert = sqlite.insert if session.get_bind().dialect.name == "sqlite" else postgresql.insert
    identity = {"id": run.model_id, "project": run.project, "repository": run.repository, "name": run.name}
    session.execute(insert(Model).values(identity).on_conflict_do_nothing())


def rows(run: Run, report: Report) -> list[dict[str, object]]:
    """A run's `TargetRow`s."""
    of_run = {key: getattr(run, key) for key in ("model_id", "precision", "as_of", "created_at")}
    failing = {finding.target for finding in report.findings if finding.severity == "error"}
    found = dict.fromkeys(failing, ("fail", False))
    found |= {each.name: (each.verdict, bool(each.not_checked)) for each in report.targets}
    means: dict[str, dict[str, dict[str, object]]] = {name: {} for name in found}
    for row in report.metrics:
        outputs = means.get(row.target, {})
        if row.output in outputs or len(outputs) < OUTPUTS_KEPT:
            outputs.setdefault(row.output, {})[row.metric] = row.mean
    return [
        of_run | {"target": name, "verdict": verdict, "has_gaps": gaps, "tier": _tier(run), "metrics": means[name]}
        for name, (verdict, gaps) in found.items()
    ]


def _tier(run: Run) -> int:
    if run.pull_request or run.fix or run.from_fork:
        return ASIDE
    if run.on_default_branch or (not run.default_branch and run.branch in USUAL_DEFAULTS):
        return DEFAULT_BRANCH
    return ASIDE if run.branch else NO_BRANCH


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
        session.add(ModelState(model_id=key, precision=precision, target=target, **runs))
    session.flush()
    model.retired = bool(model.retired_at) and not session.scalar(select(exists().where(ModelState.model_id == key)))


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


def standings(
    session: Session, caller: Caller, *, project: str | None = None, name: str | None = None, key: str | None = None
) -> list[Standing]:
    """The worst first, and the retired last. `name` is a part of the name, in any case."""
    wanted = [caller.sees(Model.project), Model.project == project if project else true()]
    wanted += [
        Model.name.icontains(key_text(name), autoescape=True) if name else true(),
        Model.id == key if key else true(),
    ]
    found = {model.id: Standing(model) for model in session.scalars(select(Model).where(*wanted))}
    current = select(ModelState.run_id).join(Model).where(*wanted)
    counts = results.error_counts(session, current)
    runs = select(Run.id, Run.commit, Run.created_at)
    ids = current.union(current.with_only_columns(ModelState.since_id))
    points = {row[0]: Point(*row) for row in session.execute(runs.where(Run.id.in_(ids)))}
    same = (TargetRow.run_id == ModelState.run_id) & (TargetRow.target == ModelState.target)
    states = (
        select(*ModelState.__table__.columns, TargetRow.verdict, TargetRow.has_gaps).join(Model).join(TargetRow, same)
    )
    for row in session.execute(states.where(*wanted).order_by(ModelState.target, ModelState.precision)):
        if row.model_id in found and points.keys() >= {row.run_id, row.since_id}:  # A run may have ended meanwhile.
            judged = Judged.of(row.verdict, row.has_gaps, *counts.get((row.run_id, row.target), ()))
            state = State(row.target, row.precision, judged, points[row.run_id], points[row.since_id])
            found[row.model_id].states.append(state)
    order = [*WORST_FIRST, None]
    return sorted(found.values(), key=lambda it: (it.model.retired, order.index(it.result), it.model.name, it.model.id))


def count_results(session: Session, caller: Caller, project: str | None, **wanted: str | None) -> Counter[str]:
    """How many models have each result, on the target and at the precision `wanted`."""
    chosen = [getattr(ModelState, name) == value for name, value in wanted.items() if value]
    chosen += [caller.sees(Model.project), Model.project == project if project else true()]
    of_state = FindingRow.run_id == ModelState.run_id, FindingRow.target == ModelState.target
    is_open = exists().where(*of_state, FindingRow.severity == "error", ~is_waived(ModelState.model_id))
    same = (TargetRow.run_id == ModelState.run_id) & (TargetRow.target == ModelState.target)
    query = (
        select(ModelState.model_id, TargetRow.verdict, TargetRow.has_gaps, is_open).join(Model).join(TargetRow, same)
    )
    states = defaultdict(list)
    for key, verdict, has_gaps, has_open in session.connection().execute(query.where(*chosen)):
        states[key].append(
            Judged.of(verdict, has_gaps, int(verdict == "fail"), int(not has_open and verdict == "fail"))
        )
    return Counter(Judged.together(each).result for each in states.values())


def history(session: Session, model: Model, state: State, most: int) -> Sequence[tuple[Point, TargetRow]]:
    """The latest runs that count on one target, oldest first."""
    here = TargetRow.precision == state.precision, TargetRow.target == state.target
    query = select(TargetRow, Run.commit).join(Run, Run.id == TargetRow.run_id)
    query = query.where(*counting_rows(session, model, ever=True), *here).order_by(*(each.desc() for each in ORDER))
    found = [(Point(row.run_id, commit, row.created_at), row) for row, commit in session.execute(query.limit(most))]
    return found[::-1]


def standing(session: Session, caller: Caller, key: str) -> Standing:
    return next(iter(standings(session, caller, key=key)), None) or Standing(one(session, caller, key))
