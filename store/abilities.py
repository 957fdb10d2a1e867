"""What a worker can do, and what a run needs of one.

An ability is a target, a kind of model (`pt2`, `paddle`), or `@NAME` for a toolchain that can export models.
"""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.converters import specs
from opblame.converters.toolchains import toolchains
from opblame.store.tables import Worker
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.model_names import PADDLE, PT2, ability
from opblame.verifier.schema.options import TARGETS, Options

RUNS_ENGINES = "tensorrt"


def is_target(name: str) -> bool:
    return name not in (PT2, PADDLE) and not name.startswith("@")


def needs_of(session: Session, model_name: str, options: Options, has_engine: bool = False) -> list[str]:
    """An engine waits for a GPU worker if the service has one. Otherwise any worker says that it can't be checked."""
    source = f"@{options.source_toolchain}" if options.source_toolchain else ability(model_name)
    for_engine = has_engine and any(RUNS_ENGINES in each for each in session.scalars(select(Worker.abilities)))
    return sorted({*options.required_targets, source, RUNS_ENGINES if for_engine else ""} - {""})


def check_targets(session: Session, targets: Iterable[str], source_toolchain: str = "") -> None:
    """Refuse what would wait for ever. A worker that is still starting beside the API has announced nothing yet."""
    asked = [name for name in targets if name not in TARGETS]
    if not asked and not source_toolchain:
        return
    announced = [name for worker in session.scalars(select(Worker)) for name in (*worker.abilities, *worker.problems)]
    known = list(dict.fromkeys([*specs.available(), *filter(is_target, announced)]))
    for name in asked:
        if name not in known:
            raise InputError(f"No worker has announced the target {name}: {specs.no_such_target(name, known)}")
    if source_toolchain and source_toolchain not in toolchains() and f"@{source_toolchain}" not in announced:
        raise InputError(f"No worker has announced the toolchain {source_toolchain}. The operator adds toolchains.")
