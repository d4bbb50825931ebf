"""Gives every failure the one error body."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from service.errors import InvalidInput, SidegateError
from service.schemas import ErrorBody, ErrorDetail, describe_invalid

SHAPES = "<single>", "<batch>"
"""Tags for the two bodies that /ablate takes."""

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def error_json(error: SidegateError) -> str:
    message = str(error).encode(errors="backslashreplace").decode()
    return ErrorBody(error=ErrorDetail(code=error.code, message=message)).model_dump_json()


def error_response(error: SidegateError, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _HEADERS.get(error.status)
    return Response(error_json(error), error.status, headers, "application/json")


async def handle(_: Request, error: Exception) -> Response:
    if isinstance(error, SidegateError):
        return error_response(error)
    if isinstance(error, RequestValidationError):
        return error_response(InvalidInput(_describe(error), status=422))
    if isinstance(error, HTTPException):
        code = (
            HTTPStatus(error.status_code).name.lower() if error.status_code != 413 else "too_long"
        )
        detail = f"{error.detail}: {error.__cause__}" if error.__cause__ else error.detail
        failure = SidegateError(detail, code=code, status=error.status_code)
        return error_response(failure, error.headers)
    return error_response(SidegateError("The server failed; its log has the cause."))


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
