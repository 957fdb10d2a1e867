"""The dashboard's pages for webhooks. Each form does what the API's route of the same name does."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from opblame.service.api import webhooks as api
from opblame.service.context import TheStore
from opblame.service.dashboard import shown_once
from opblame.service.dashboard.rendering import Once, render
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.schemas import webhooks as schemas
from opblame.service.schemas.problems import explain
from opblame.store import access
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.errors import ConflictError
from opblame.store.webhooks import queries as webhook_queries
from opblame.store.webhooks.tables import Endpoint, Integration
from opblame.verifier.schema.errors import InputError

router = signed_in_router()

ROWS = 15
PageNumber = Annotated[int, Query(ge=1, le=10**6)]


async def _fields(request: Request) -> dict[str, Any]:
    """The form without its empty fields."""
    form = await request.form()
    fields: dict[str, Any] = {key: value for key, value in form.items() if isinstance(value, str) and value.strip()}
    return {key: value for key, value in fields.items() if key not in ("csrf", "once")}


Fields = Annotated[dict[str, Any], Depends(_fields)]


@router.get("/webhooks")
def webhooks(
    request: Request, store: TheStore, caller: Reader, checks: PageNumber = 1, deliveries: PageNumber = 1
) -> Response:
    return _overview(request, store, caller, checks, deliveries)


@router.get("/webhooks/checks/{id}")
def check_page(id: str, request: Request, store: TheStore, caller: Reader) -> Response:
    return render(request, "webhook_check.html", check=api.get_check(id, store, caller))


@router.post("/webhooks/checks/{id}/retry")
def retry_check(id: str, store: TheStore, caller: Writer) -> Response:
    return RedirectResponse(f"/webhooks/checks/{api.retry_check(id, store, caller).id}", 303)


@router.post("/webhooks/integrations")
def add_integration(request: Request, store: TheStore, caller: Writer, fields: Fields, once: Once) -> Response:
    def make() -> tuple[str, str | None]:
        made = api.add_integration(
            schemas.IntegrationRequest.model_validate(_with_options(fields, {})), request, store, caller
        )
        return f"/webhooks/integrations/{made.id}", made.secret

    try:
        return shown_once.redirect(request, once, make)
    except (ValidationError, InputError) as error:
        return _overview(request, store, caller, refused={"integration": _typed(fields, error)})


@router.get("/webhooks/integrations/{id}/edit")
def integration_form(id: str, request: Request, store: TheStore, caller: Reader) -> Response:
    integration = _integration(id, request, store, caller)
    typed = {key: str(value).lower() if isinstance(value, bool) else value for key, value in integration}
    typed["targets"] = ", ".join(integration.options.targets)
    return render(request, "webhook_edit.html", integration=integration, typed=typed)


@router.post("/webhooks/integrations/{id}/edit")
def change_integration(id: str, request: Request, store: TheStore, caller: Writer, fields: Fields) -> Response:
    integration = _integration(id, request, store, caller)
    values = {"workflows": "*", "artifacts": "*"} | _with_options(fields, integration.options.model_dump())
    try:
        api.change_integration(id, schemas.IntegrationChange.model_validate(values), request, store, caller)
    except (ValidationError, InputError) as error:
        return render(request, "webhook_edit.html", 422, integration=integration, typed=_typed(fields, error))
    return RedirectResponse("/webhooks", 303)


@router.get("/webhooks/integrations/{id}")
def new_integration(id: str, request: Request, store: TheStore, caller: Reader) -> Response:
    integration = _integration(id, request, store, caller)
    return _with_secret(request, integration=integration, endpoint=None)


@router.post("/webhooks/integrations/{id}/delete")
def delete_integration(id: str, store: TheStore, caller: Writer) -> Response:
    api.delete_integration(id, store, caller)
    return RedirectResponse("/webhooks", 303)


@router.post("/webhooks/endpoints")
def add_endpoint(request: Request, store: TheStore, caller: Writer, fields: Fields, once: Once) -> Response:
    def make() -> tuple[str, str | None]:
        made = api.add_endpoint(schemas.EndpointRequest.model_validate(fields), request, store, caller)
        return f"/webhooks/endpoints/{made.id}", made.secret

    try:
        return shown_once.redirect(request, once, make)
    except (ValidationError, ConflictError, InputError) as error:
        return _overview(request, store, caller, refused={"endpoint": _typed(fields, error)})


@router.get("/webhooks/endpoints/{id}")
def new_endpoint(id: str, request: Request, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        endpoint = schemas.Endpoint.model_validate(webhook_queries.one(session, caller, Endpoint, id))
    return _with_secret(request, integration=None, endpoint=endpoint)


@router.post("/webhooks/endpoints/{id}/{action}")
def act_on_endpoint(
    id: str, action: Literal["ping", "enable", "disable", "delete"], store: TheStore, caller: Writer
) -> Response:
    if action == "ping":
        api.ping_endpoint(id, store, caller)
    elif action == "delete":
        api.delete_endpoint(id, store, caller)
    else:
        api.change_endpoint(id, schemas.EndpointChange(enabled=action == "enable"), store, caller)
    return RedirectResponse("/webhooks#out", 303)


@router.post("/webhooks/deliveries/{id}/redeliver")
def redeliver(id: str, store: TheStore, caller: Writer) -> Response:
    api.redeliver(id, store, caller)
    return RedirectResponse("/webhooks#deliveries", 303)


def _with_secret(request: Request, **made: object) -> Response:
    return shown_once.show(request, lambda secret: render(request, "webhook_secret.html", 200, secret=secret, **made))


def _integration(id: str, request: Request, store: Store, caller: Caller) -> schemas.Integration:
    with store.database.read() as session:
        return api.show_integration(request, store, webhook_queries.one(session, caller, Integration, id))


def _with_options(fields: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Of the options, the form has only the targets."""
    targets = fields.get("targets", "").replace(",", " ").split()
    return {key: value for key, value in fields.items() if key != "targets"} | {
        "options": options | {"targets": targets}
    }


def _typed(fields: dict[str, Any], error: Exception) -> dict[str, Any]:
    """For the form again: what was typed, apart from secrets, and why it was refused."""
    message = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        name = next((part for part in reversed(first["loc"]) if isinstance(part, str)), "base_url")
        message = f"{name}: {explain(first)}."
    return {key: value for key, value in fields.items() if key not in ("token", "secret")} | {"message": message}


def _overview(
    request: Request,
    store: Store,
    caller: Caller,
    checks: int = 1,
    deliveries: int = 1,
    refused: dict[str, dict[str, Any]] | None = None,
) -> Response:
    with store.database.read() as session:
        projects = access.projects(session, caller)
    everything = schemas.ProjectFilter(limit=1000, offset=0)
    return render(
        request,
        "webhooks.html",
        422 if refused else 200,
        integrations=api.list_integrations(request, store, caller, everything),
        endpoints={endpoint.id: endpoint for endpoint in api.list_endpoints(store, caller, everything)},
        # The one row too many tells the page that there is a next one.
        checks=api.list_checks(store, caller, schemas.CheckFilter(limit=ROWS + 1, offset=(checks - 1) * ROWS)),
        deliveries=api.list_deliveries(
            store, caller, schemas.DeliveryFilter(limit=ROWS + 1, offset=(deliveries - 1) * ROWS)
        ),
        pages={"checks": checks, "deliveries": deliveries},
        projects=projects,
        rows=ROWS,
        refused=refused or {},
    )
