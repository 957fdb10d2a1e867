"""Uploading from the browser. Its router has no limit on the body, since `receive_run` applies the upload's own."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from opblame.service.api import schemas
from opblame.service.api.intake import receive_run
from opblame.service.context import TheStore
from opblame.service.pages import render
from opblame.service.sign_in import Reader, ScriptWriter
from opblame.store import queries
from opblame.verifier.options import TARGETS, Precision

router = APIRouter(include_in_schema=False)


@router.get("/upload")
def upload_page(request: Request, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        workers = [worker for worker in store.queues.live_workers(session) if not worker.draining]
        return render(
            request,
            "upload.html",
            targets={target: any(target in worker.abilities for worker in workers) for target in TARGETS},
            precisions=get_args(Precision),
            projects=queries.projects(session, caller),
            most_bytes=store.settings.max_upload_bytes,
        )


@router.post("/upload", status_code=202)
async def upload(request: Request, store: TheStore, caller: ScriptWriter) -> schemas.Run:
    return await receive_run(request, store, caller, None)
