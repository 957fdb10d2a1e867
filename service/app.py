"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from prometheus_client import CollectorRegistry, ProcessCollector

from opblame.service import problems
from opblame.service.api import files, findings, health, models, runs, sweeps, tokens, webhooks, workers
from opblame.service.dashboard import pages
from opblame.service.dashboard.rendering import render
from opblame.service.middleware import Observed
from opblame.store.access import digest
from opblame.store.core import Store


def make_app(store: Store, admin_token: str) -> FastAPI:
    app = FastAPI(
        title="opblame",
        version=version("opblame"),
        summary="Upload a model, and get the operators that make it wrong after conversion.",
        docs_url=None,  # FastAPI's own pages load from a CDN.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store = store
    app.state.admin_digest = digest(admin_token)
    app.state.metrics = registry = CollectorRegistry()
    registry.register(health.StoreCollector(store))
    ProcessCollector(registry=registry)

    for routes in (runs, models, findings, sweeps, files, workers, tokens, webhooks, health):
        app.include_router(routes.router)
    app.include_router(webhooks.signed)
    for router in pages.ROUTERS:
        app.include_router(router)
    app.add_route("/docs", lambda request: render(request, "docs.html"), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("opblame.service.dashboard", "static")]))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
    app.add_middleware(Observed, registry=registry)
    problems.install(app)
    return app
