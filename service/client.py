"""A small client for the HTTP API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from service.errors import InvalidInput, SidegateError, Unavailable
from service.options import DEFAULT_URL
from service.schemas import Ablation, Done, ErrorBody, Info, Token

Result = TypeVar("Result", bound=BaseModel)
# A proxy from the environment could not reach this machine, and would see the keys.
_DIRECT = dict.fromkeys(f"all://{host}" for host in ("127.0.0.1", "localhost", "[::1]"))


class Connection:
    """Every failure is a `SidegateError`."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None):
        headers = [(b"Authorization", f"Bearer {api_key}".encode())] if api_key else []
        self._url = url
        try:
            timeout = httpx.Timeout(None, connect=10)
            self._http = httpx.Client(
                base_url=url, headers=headers, timeout=timeout, mounts=_DIRECT
            )
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url} is not a URL: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def _fetch(self, result: type[Result], method: str, path: str, **request: Any) -> Result:
        with self._call(method, path, **request) as response:
            return result.model_validate_json(response.read())

    @contextmanager
    def _call(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    raise _failure(response.read(), response.status_code)
                yield response
        except httpx.TransportError as error:
            message = f"No answer from {self._url} ({error}). Is `sidegate serve` running there?"
            raise Unavailable(message) from error
        except ValidationError as error:
            raise Unavailable(f"{self._url} does not answer like a Sidegate server.") from error
        except ValueError as error:
            raise InvalidInput(f"The request cannot be written as JSON: {error}") from error


class Client(Connection):
    """Keyword options are the request's fields."""

    def generate(self, content: str, context: str = "", **options: Any) -> Done:
        body = {"content": content, "context": context, **options, "stream": False}
        return self._fetch(Done, "POST", "/generate", json=body)

    def stream(self, content: str, context: str = "", **options: Any) -> Iterator[Token | Done]:
        """Each token, then the `Done`. A stream that is cut short raises."""
        body, done = {"content": content, "context": context, **options, "stream": True}, None
        with self._call("POST", "/generate", json=body) as response:
            for event, data in _events(response):
                if event == "error":
                    raise _failure(data, 500)
                if event == "done":
                    done = Done.model_validate_json(data)
                else:
                    yield Token.model_validate_json(data)
        if done is None:
            raise Unavailable("The server closed the stream before the answer was complete.")
        yield done

    def ablate(self, content: str, context: str = "", **options: Any) -> Ablation:
        body = {"content": content, "context": context, **options}
        return self._fetch(Ablation, "POST", "/ablate", json=body)

    def info(self) -> Info:
        return self._fetch(Info, "GET", "/info")


def _events(response: httpx.Response) -> Iterator[tuple[str, bytes]]:
    # Not `iter_lines`: it also breaks at U+2028 and U+0085, which the model may write.
    pending = b""
    for chunk in response.iter_bytes():
        *blocks, pending = (pending + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.partition(b": ")[::2] for line in block.split(b"\n"))
            if b"event" in fields:
                yield fields[b"event"].decode(), fields[b"data"]


def _failure(body: bytes, status: int) -> SidegateError:
    try:
        error = ErrorBody.model_validate_json(body).error
    except ValidationError:
        return SidegateError(f"The server answered with HTTP {status}.", status=status)
    return SidegateError(error.message, code=error.code, status=status)
