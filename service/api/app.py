"""The application factory."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from service.api import checkpoints, playground, routes
from service.api.failures import handle
from service.api.guard import Guard
from service.api.journal import Journal
from service.api.keys import Keys
from service.api.metrics import Metrics
from service.api.openai import routes as openai
from service.api.state import State
from service.errors import SidegateError
from service.schemas import ErrorBody


def create_app(state: State, keys: Keys) -> FastAPI:
    app = FastAPI(
        title="Sidegate",
        summary="Steer a frozen language model from a second stream.",
        version=version("sidegate"),
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.state.service, app.state.metrics = state, Metrics(state)
    # `Guard` checks the keys. The dependency only gives /docs its Authorize button.
    bearer = [Depends(HTTPBearer(auto_error=False))]
    for router in (routes.router, openai.router):
        app.include_router(router, dependencies=bearer if keys.required else [])
    app.include_router(checkpoints.router, dependencies=bearer)
    app.include_router(playground.router)
    app.add_middleware(Guard, state=state, keys=keys)
    app.add_middleware(Journal, metrics=app.state.metrics)
    for kind in (SidegateError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle)
    return app
