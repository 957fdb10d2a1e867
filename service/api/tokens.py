"""Projects' tokens, which only the admin manages."""

from opblame.service.api.auth import AdminRoute, guarded_router
from opblame.service.context import TheStore
from opblame.service.schemas.problems import documented
from opblame.service.schemas.runs import NewToken, Token, TokenRequest
from opblame.store import access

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


@router.delete("/tokens/{id}", status_code=204, responses=documented(404))
def revoke_token(id: str, store: TheStore) -> None:
    """This also ends the browser sessions that it opened."""
    with store.database.write() as session:
        access.revoke_token(session, id)
