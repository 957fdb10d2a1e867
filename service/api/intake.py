"""Turns a request with the form into a queued run, for the API and for the dashboard's upload."""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from opblame.service.api.bodies import Multipart, limited
from opblame.service.api.form import FormReader
from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas import runs as schemas
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.runs import queries
from opblame.store.runs import steps as run_steps


async def receive_run(request: Request, store: Store, caller: Caller, idempotency_key: str | None) -> schemas.Run:
    body = Multipart(request.headers.get("content-type", ""), limited(request, store.settings.max_upload_bytes))
    reader = FormReader(store)

    def check_room() -> None:
        with store.database.read() as session:
            if not (idempotency_key and queries.key_is_known(session, caller, idempotency_key)):
                run_steps.check_room(store, session)

    def submit(submission: run_steps.Submission) -> schemas.Run:
        with store.database.write() as session:
            return run_presenter.show_run(store, session, run_steps.submit(store, session, submission, reader.uploads))

    await run_in_threadpool(check_room)
    try:
        return await run_in_threadpool(submit, await reader.read(body, caller, idempotency_key))
    finally:
        await run_in_threadpool(store.files.discard, [upload.key for upload in reader.uploads])
