"""Webhooks, in and out. No route connects to anything: workers do that."""

from ipaddress import ip_address
from secrets import token_hex
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError
from sqlalchemy import select

from opblame.integrations.addresses import PLAIN_HTTP, may_go_plain
from opblame.integrations.http import parse_url
from opblame.integrations.outgoing import new_secret
from opblame.integrations.provider import UNDER_WAY
from opblame.integrations.providers import PROVIDERS
from opblame.service.api.auth import Lister, TheCaller, guarded_router, project_for
from opblame.service.context import TheStore
from opblame.service.presenters.checks import show_checks
from opblame.service.schemas import webhooks as schemas
from opblame.service.schemas.problems import documented
from opblame.store.abilities import check_targets
from opblame.store.access import lock_project
from opblame.store.core import Store
from opblame.store.runs import steps as run_steps
from opblame.store.webhooks import checks, deliveries, integrations, queries
from opblame.store.webhooks.tables import Check, Delivery, Endpoint, Integration
from opblame.verifier.schema.errors import InputError

MAX_SETTINGS_BYTES = 64 * 1024
MAX_EVENT_BYTES = 25 * 1024**2
"""GitHub's own limit."""
NOT_SIGNED = "There is no such integration, or the request is not signed with its secret."

router = guarded_router("webhooks")
signed = APIRouter(prefix="/api/v1", include_in_schema=False)
"""For routes that check a signature in place of a token. Their requests are the providers' to describe."""


@signed.post("/integrations/{id}/events", status_code=202, max_body_size=MAX_EVENT_BYTES)
async def receive_event(id: str, request: Request, store: TheStore) -> schemas.Receipt:
    """For GitHub and GitLab to call. An event that is of no use gets 202 too, as GitLab disables a hook that fails."""

    def find() -> Integration | None:
        with store.database.read() as session:
            return session.scalar(select(Integration).filter_by(id=id, deleted=False))

    def accept(integration: Integration, body: bytes) -> schemas.Receipt:
        provider = PROVIDERS[integration.provider]
        if not provider.is_authentic(store.secrets.decrypt(integration.secret), request.headers, body):
            raise HTTPException(401, NOT_SIGNED)
        try:
            pipeline = provider.read_event(request.headers, body)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"This is no {provider.title} event, at {first['loc']}: {first['msg']}.") from None
        if not pipeline or (pipeline.attempt == UNDER_WAY and not checks.is_worth_waiting_for(integration, pipeline)):
            return schemas.Receipt(check=None, detail="Ignored: the event is not the end of a pipeline.")
        with store.database.write() as session:
            check, is_repeat, unwanted = checks.receive(session, id, pipeline, _site(request, store))
            run_steps.cancel_all(session, unwanted)
        detail = f"Ignored. {check.message}" if check.status == "ignored" else "Accepted."
        return schemas.Receipt(check=check.id, detail="Already received." if is_repeat else detail)

    if not (integration := await run_in_threadpool(find)):
        raise HTTPException(401, NOT_SIGNED)
    return await run_in_threadpool(accept, integration, await request.body())


@router.post("/integrations", status_code=201, max_body_size=MAX_SETTINGS_BYTES, responses=documented(400, 413))
def add_integration(
    wanted: schemas.IntegrationRequest, request: Request, store: TheStore, caller: TheCaller
) -> schemas.NewIntegration:
    """Have a repository's pipelines checked. Give the provider the answer's `url` and `secret`."""
    _check_is_encrypted(store, wanted.base_url or "")
    secret = wanted.secret or new_secret()
    made = None if wanted.secret else secret
    secrets = {"token": store.secrets.encrypt(wanted.token), "secret": store.secrets.encrypt(secret)}
    chosen = {"id": token_hex(12), "project": project_for(store, caller, wanted.project), "made_by": caller.token}
    integration = Integration(**wanted.model_dump(mode="json") | chosen | secrets)
    with store.database.write() as session:
        check_targets(session, wanted.options.targets, wanted.options.source_toolchain)
        lock_project(session, integration.project)
        integration.label = checks.free_label(session, integration)
        session.add(integration)
    return schemas.NewIntegration(**dict(show_integration(request, store, integration)), secret=made)


@router.get("/integrations", responses=documented(404))
def list_integrations(
    request: Request, store: TheStore, caller: Lister, where: Annotated[schemas.ProjectFilter, Query()]
) -> list[schemas.Integration]:
    with store.database.read() as session:
        found = queries.newest(session, caller, Integration, **where.model_dump())
        return [show_integration(request, store, integration) for integration in found]


@router.patch("/integrations/{id}", max_body_size=MAX_SETTINGS_BYTES, responses=documented(400, 404, 413))
def change_integration(
    id: str, change: schemas.IntegrationChange, request: Request, store: TheStore, caller: TheCaller
) -> schemas.Integration:
    with store.database.write() as session:
        integration = queries.one(session, caller, Integration, id)
        if change.options:
            check_targets(session, change.options.targets, change.options.source_toolchain)
        if change.enabled is False:
            run_steps.cancel_all(session, integrations.disable(session, integration))
        for name, value in change.model_dump(mode="json").items():
            if value is not None:
                setattr(integration, name, store.secrets.encrypt(value) if name in ("token", "secret") else value)
    return show_integration(request, store, integration)


@router.delete("/integrations/{id}", status_code=204, responses=documented(404))
def delete_integration(id: str, store: TheStore, caller: TheCaller) -> None:
    """Its open checks end with a final status, and their runs are cancelled. Then its checks go; their runs stay."""
    with store.database.write() as session:
        run_steps.cancel_all(session, integrations.remove(session, queries.one(session, caller, Integration, id)))


@router.get("/checks", responses=documented(404))
def list_checks(store: TheStore, caller: Lister, where: Annotated[schemas.CheckFilter, Query()]) -> list[schemas.Check]:
    """What became of each pipeline, newest first."""
    with store.database.read() as session:
        return show_checks(store, session, queries.newest(session, caller, Check, **where.model_dump()))


@router.get("/checks/{id}", responses=documented(404))
def get_check(id: str, store: TheStore, caller: TheCaller) -> schemas.Check:
    with store.database.read() as session:
        return show_checks(store, session, [queries.one(session, caller, Check, id)])[0]


@router.post("/checks/{id}/retry", status_code=202, responses=documented(404, 409))
def retry_check(id: str, store: TheStore, caller: TheCaller) -> schemas.Check:
    """Start again from the artifacts, with the integration's present settings. A final status stays meanwhile."""
    with store.database.write() as session:
        check = queries.one(session, caller, Check, id)
        run_steps.cancel_all(session, checks.retry(session, check))
        return show_checks(store, session, [check])[0]


@router.post("/endpoints", status_code=201, max_body_size=MAX_SETTINGS_BYTES, responses=documented(400, 409, 413))
def add_endpoint(
    wanted: schemas.EndpointRequest, request: Request, store: TheStore, caller: TheCaller
) -> schemas.NewEndpoint:
    """Have a signed `run.finished` message sent to a URL whenever one of the project's runs ends."""
    project, secret = project_for(store, caller, wanted.project), new_secret()
    with store.database.write() as session:
        endpoint = deliveries.add_endpoint(store.secrets, session, project, wanted.url, secret, _site(request, store))
        endpoint.name, endpoint.made_by = wanted.name, caller.token
    return schemas.NewEndpoint.model_validate(endpoint).model_copy(update={"secret": secret})


@router.get("/endpoints", responses=documented(404))
def list_endpoints(
    store: TheStore, caller: Lister, where: Annotated[schemas.ProjectFilter, Query()]
) -> list[schemas.Endpoint]:
    with store.database.read() as session:
        found = queries.newest(session, caller, Endpoint, **where.model_dump())
        return list(map(schemas.Endpoint.model_validate, found))


@router.patch("/endpoints/{id}", max_body_size=MAX_SETTINGS_BYTES, responses=documented(400, 404, 413))
def change_endpoint(id: str, change: schemas.EndpointChange, store: TheStore, caller: TheCaller) -> schemas.Endpoint:
    with store.database.write() as session:
        endpoint = queries.one(session, caller, Endpoint, id)
        endpoint.enabled = change.enabled
    return schemas.Endpoint.model_validate(endpoint)


@router.delete("/endpoints/{id}", status_code=204, responses=documented(404))
def delete_endpoint(id: str, store: TheStore, caller: TheCaller) -> None:
    with store.database.write() as session:
        session.delete(queries.one(session, caller, Endpoint, id))


@router.post("/endpoints/{id}/ping", status_code=202, responses=documented(404, 409))
def ping_endpoint(id: str, store: TheStore, caller: TheCaller) -> schemas.Delivery:
    with store.database.write() as session:
        delivery = deliveries.add(session, queries.one(session, caller, Endpoint, id), None)
    return schemas.Delivery.model_validate(delivery)


@router.get("/deliveries", responses=documented(404))
def list_deliveries(
    store: TheStore, caller: Lister, where: Annotated[schemas.DeliveryFilter, Query()]
) -> list[schemas.Delivery]:
    """Newest first."""
    with store.database.read() as session:
        found = queries.newest(session, caller, Delivery, **where.model_dump())
        return list(map(schemas.Delivery.model_validate, found))


@router.post("/deliveries/{id}/redeliver", status_code=202, responses=documented(404, 409))
def redeliver(id: str, store: TheStore, caller: TheCaller) -> schemas.Delivery:
    """Send it again now, with the same `webhook-id` and a fresh schedule of retries."""
    with store.database.write() as session:
        delivery = queries.one(session, caller, Delivery, id)
        session.refresh(delivery, with_for_update=True)
        deliveries.queue(session, delivery)
    return schemas.Delivery.model_validate(delivery)


def show_integration(request: Request, store: Store, integration: Integration) -> schemas.Integration:
    url = f"{_site(request, store)}/api/v1/integrations/{integration.id}/events"
    return schemas.Integration.model_validate(integration).model_copy(update={"url": url})


def _check_is_encrypted(store: Store, base_url: str) -> None:
    """Refuse at once what can be told without a look-up. The worker checks the address that it connects to."""
    url, private = parse_url(base_url), store.settings.private_networks
    try:
        is_near = may_go_plain(ip_address(url.host), private)
    except ValueError:
        is_near = bool(private) or url.host == "localhost"
    if url.scheme == "http" and not is_near:
        raise InputError(PLAIN_HTTP.format(url.host))


def _site(request: Request, store: Store) -> str:
    return str(store.settings.public_url or request.base_url).rstrip("/")
