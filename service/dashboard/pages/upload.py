"""Uploading from the browser. Its router has no limit on the body, since `receive_run` applies the upload's own."""

from fastapi import APIRouter, Request, Response

from opblame.service.api.intake import receive_run
from opblame.service.context import TheStore
from opblame.service.dashboard.rendering import render
from opblame.service.dashboard.sign_in import Reader, ScriptWriter
from opblame.service.presenters.runs import offered_targets
from opblame.service.schemas import runs as schemas
from opblame.store import access
from opblame.verifier.schema.option_fields import OPTION_FIELDS

router = APIRouter(include_in_schema=False)


@router.get("/upload")
def upload_page(request: Request, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        abilities = {name for worker in store.queues.live_workers(session) for name in worker.abilities}
        return render(
            request,
            "upload.html",
            targets=offered_targets(store, session),
            toolchains=sorted(name[1:] for name in abilities if name.startswith("@")),
            options=OPTION_FIELDS,
            projects=access.projects(session, caller),
            most_bytes=store.settings.max_upload_bytes,
        )


@router.post("/upload", status_code=202)
async def upload(request: Request, store: TheStore, caller: ScriptWriter) -> schemas.Run:
    return await receive_run(request, store, caller, None)
