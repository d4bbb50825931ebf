"""The application factory."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from service.api.failures import handle
from service.api.guard import Guard
from service.api.routes import State, router
from service.errors import SidegateError


def create_app(state: State, api_key: str | None = None) -> FastAPI:
    app = FastAPI(
        title="Sidegate",
        summary="Steer a frozen language model from a second stream.",
        version=version("sidegate"),
        redoc_url=None,
    )
    app.state.service = state
    # `Guard` checks the key. The dependency only gives /docs its Authorize button.
    documented = [Depends(HTTPBearer(auto_error=False))] if api_key else []
    app.include_router(router, dependencies=documented)
    app.add_middleware(Guard, api_key=api_key)
    for kind in (SidegateError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    return app
