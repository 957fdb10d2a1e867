"""Files by their hash, so that a client uploads only what its project lacks."""

from typing import Annotated

from fastapi import Path, Request
from fastapi.concurrency import run_in_threadpool

from opblame.service.api.auth import TheCaller, guarded_router, project_for
from opblame.service.api.bodies import limited
from opblame.service.context import TheStore
from opblame.service.presenters.runs import BINARY
from opblame.service.schemas.problems import SHA256, documented
from opblame.service.schemas.runs import ProjectName
from opblame.store import files
from opblame.store.access import lock_project
from opblame.store.errors import NotFoundError
from opblame.verifier.schema.errors import InputError

router = guarded_router("files")
Sha256 = Annotated[str, Path(pattern=SHA256)]
RAW_BODY = {"requestBody": {"content": {BINARY: {"schema": {"type": "string", "format": "binary"}}}}}


@router.get("/files/{sha256}", status_code=204, responses=documented(404))
def find_file(sha256: Sha256, store: TheStore, caller: TheCaller, project: ProjectName | None = None) -> None:
    """Whether the project holds this content."""
    owner = project_for(store, caller, project)
    with store.database.read() as session:
        if not files.find(session, owner, sha256):
            raise NotFoundError("The project holds no such file.")


@router.put("/files/{sha256}", status_code=204, openapi_extra=RAW_BODY, responses=documented(400, 413, 507))
async def put_file(
    sha256: Sha256, request: Request, store: TheStore, caller: TheCaller, project: ProjectName | None = None
) -> None:
    """Store content, for a run to name as `sha256:HASH/NAME`."""
    owner = await run_in_threadpool(project_for, store, caller, project)
    upload = await store.files.put(limited(request, store.settings.max_upload_bytes))

    def keep() -> None:
        try:
            if upload.sha256 != sha256:
                raise InputError(f"The content's SHA-256 is {upload.sha256}. Did the file change as it was sent?")
            with store.database.write() as session:
                lock_project(session, owner)
                files.keep(session, owner, upload)
        finally:
            store.files.discard([upload.key])

    await run_in_threadpool(keep)
