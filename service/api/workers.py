"""The workers that are alive."""

from opblame.service.api.auth import guarded_router
from opblame.service.context import TheStore
from opblame.service.schemas.runs import Worker

router = guarded_router("workers")


@router.get("/workers")
def list_workers(store: TheStore) -> list[Worker]:
    with store.database.read() as session:
        return [Worker.model_validate(worker) for worker in store.queues.live_workers(session)]
