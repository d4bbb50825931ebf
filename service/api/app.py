"""The application factory."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from service.api import checkpoints, routes
from service.api.failures import handle
from service.api.guard import Guard, Keys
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
    app.state.service = state
    # `Guard` checks the keys. The dependency only gives /docs its Authorize button.
    bearer = [Depends(HTTPBearer(auto_error=False))]
    app.include_router(routes.router, dependencies=bearer if keys.api else [])
    app.include_router(checkpoints.router, dependencies=bearer)
    app.add_middleware(Guard, keys=keys)
    for kind in (SidegateError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    return app
