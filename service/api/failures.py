"""Gives every failure the one error body."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from service.api.state import Visit
from service.errors import InvalidInput, SidegateError
from service.schemas import ErrorBody, ErrorDetail, describe_invalid

SHAPES = "<single>", "<batch>"
"""Tags for the two bodies that /ablate takes."""

_OPENAI_TYPES = {400: "invalid_request_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def error_json(error: SidegateError, scope: Scope) -> str:
    Visit.of(scope).error = error.code
    message = str(error).encode(errors="backslashreplace").decode()
    detail = ErrorDetail(code=error.code, message=message)
    if _is_openai(scope):
        detail.type = _OPENAI_TYPES.get(error.status, _OPENAI_TYPES[error.status // 100 * 100])
    return ErrorBody(error=detail).model_dump_json()


def error_response(
    error: SidegateError, scope: Scope, headers: Mapping[str, str] | None = None
) -> Response:
    headers = headers or _HEADERS.get(error.status)
    status = 400 if error.status == 422 and _is_openai(scope) else error.status
    return Response(error_json(error, scope), status, headers, "application/json")


async def handle(request: Request, error: Exception) -> Response:
    """For FastAPI's two kinds of exception, and our own."""
    if isinstance(error, HTTPException):
        code = (
            "too_long" if error.status_code == 413 else HTTPStatus(error.status_code).name.lower()
        )
        detail = f"{error.detail}: {error.__cause__}" if error.__cause__ else error.detail
        failure = SidegateError(detail, code=code, status=error.status_code)
        return error_response(failure, request.scope, error.headers)
    if isinstance(error, RequestValidationError):
        error = InvalidInput(_describe(error), status=422)
    assert isinstance(error, SidegateError)
    return error_response(error, request.scope)


def _is_openai(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/")


def _describe(error: RequestValidationError) -> str:
    problems: list[Any] = list(error.errors())
    if isinstance(error.body, bytes):
        return "Send the body as JSON, with the header Content-Type: application/json."
    if problems[0]["type"] == "json_invalid":
        where, cause = problems[0]["loc"][1], problems[0]["ctx"]["error"]
        return f"The body is not valid JSON at character {where}: {cause}."
    for problem in problems:
        path = problem["loc"][1:]  # Without "body", and then without the tag of /ablate's shape.
        path = path[1:] if path and path[0] in SHAPES else path
        problem["loc"] = path or ["body"]
    return describe_invalid(problems)
