"""Models with their present state, and the waivers that were made for them here."""

from typing import Annotated

from fastapi import Query

from opblame.service.api.auth import Lister, TheCaller, guarded_router
from opblame.service.context import TheStore
from opblame.service.schemas import models as schemas
from opblame.service.schemas.problems import documented
from opblame.store.runs import models, queries, waivers

router = guarded_router("models")

MAX_BODY_BYTES = 16 * 1024


@router.get("/models", responses=documented(404))
def list_models(store: TheStore, caller: Lister, where: Annotated[schemas.ModelFilter, Query()]) -> list[schemas.Model]:
    """Those that fail now come first, and the retired last."""
    with store.database.read() as session:
        found = models.ranked(session, caller, where.project, where.name)
        keys = [key for key, word in found if where.result in (None, word)][where.offset :][: where.limit]
        return list(map(_show, models.standings(session, caller, keys)))


@router.get("/models/{id}", responses=documented(404))
def get_model(id: str, store: TheStore, caller: TheCaller) -> schemas.Model:
    with store.database.read() as session:
        return _show(models.standing(session, caller, id))


@router.patch("/models/{id}", max_body_size=MAX_BODY_BYTES, responses=documented(400, 404, 413))
def change_model(id: str, change: schemas.ModelChange, store: TheStore, caller: TheCaller) -> schemas.Model:
    """A retired model no longer counts as failing now. Its next run that counts brings it back."""
    with store.database.write() as session:
        models.set_retired(session, models.one(session, caller, id), change.retired)
        return _show(models.standing(session, caller, id))


@router.post("/waivers", status_code=201, max_body_size=MAX_BODY_BYTES, responses=documented(400, 404, 413))
def add_waiver(wanted: schemas.WaiverRequest, store: TheStore, caller: TheCaller) -> schemas.Waiver:
    """The commit statuses that the finding failed are posted again."""
    with store.database.write() as session:
        run = queries.run(session, caller, wanted.run)
        return schemas.Waiver.model_validate(waivers.add(session, caller, run, **wanted.model_dump(exclude={"run"})))


@router.get("/waivers", responses=documented(404))
def list_waivers(
    store: TheStore, caller: Lister, where: Annotated[schemas.WaiverFilter, Query()]
) -> list[schemas.Waiver]:
    """Newest first, the expired too."""
    with store.database.read() as session:
        return list(map(schemas.Waiver.model_validate, waivers.newest(session, caller, **where.model_dump())))


@router.delete("/waivers/{id}", status_code=204, responses=documented(404))
def delete_waiver(id: str, store: TheStore, caller: TheCaller) -> None:
    with store.database.write() as session:
        waivers.remove(session, waivers.one(session, caller, id))


def _show(standing: models.Standing) -> schemas.Model:
    own = {key: getattr(standing.model, key) for key in ("id", "project", "repository", "name", "retired")}
    states = [vars(state) | vars(state.judged) for state in standing.states]
    return schemas.Model.model_validate(own | {"result": standing.result, "states": states}, from_attributes=True)
