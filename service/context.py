"""What every route can ask for."""

from typing import Annotated

from fastapi import Depends, Request

from opblame.store.core import Store


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


TheStore = Annotated[Store, Depends(_store)]
