"""Projects' tokens, which only the admin manages."""

from opblame.service.api.auth import AdminRoute, guarded_router
from opblame.service.context import TheStore
from opblame.service.schemas.problems import documented
from opblame.service.schemas.runs import NewToken, Token, TokenRequest
from opblame.service.schemas.webhooks import TokenWithSetUp
from opblame.store import access
from opblame.store.runs import steps as run_steps
from opblame.store.runs import waivers
from opblame.store.webhooks import integrations

router = guarded_router("tokens", AdminRoute)


@router.post("/tokens", status_code=201, max_body_size=4096, responses=documented(400, 413))
def make_token(wanted: TokenRequest, store: TheStore) -> NewToken:
    with store.database.write() as session:
        token, secret = access.make_token(session, wanted.project, wanted.name, wanted.scope)
    return NewToken(**Token.model_validate(token).model_dump(), token=secret)


@router.get("/tokens")
def list_tokens(store: TheStore) -> list[Token]:
    with store.database.read() as session:
        return [Token.model_validate(token) for token in access.tokens(session)]


@router.get("/tokens/{id}", responses=documented(404))
def get_token(id: str, store: TheStore) -> TokenWithSetUp:
    """With the webhooks and waivers that it set up, which go on working if it is revoked."""
    with store.database.read() as session:
        token = access.find_token(session, id)
        own = Token.model_validate(token).model_dump()
        return TokenWithSetUp.model_validate(own | vars(integrations.set_up_by(session, token)), from_attributes=True)


@router.delete("/tokens/{id}", status_code=204, responses=documented(404))
def revoke_token(id: str, store: TheStore, disable: bool = False) -> None:
    """This also ends its browser sessions. `disable` disables the webhooks that it set up, and ends its waivers."""
    with store.database.write() as session:
        token = access.revoke_token(session, id)
        if disable:
            set_up = integrations.set_up_by(session, token)
            for integration in set_up.integrations:
                run_steps.cancel_all(session, integrations.disable(session, integration))
            for endpoint in set_up.endpoints:
                endpoint.enabled = False
            for waiver in set_up.waivers:
                waivers.remove(session, waiver)
