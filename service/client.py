"""A small client for the HTTP API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import httpx
from pydantic import ValidationError

from service.errors import InvalidInput, SidegateError, Unavailable
from service.options import DEFAULT_URL
from service.schemas import Ablation, Done, ErrorBody, Info, Token


class Client:
    """Keyword options are the request's fields. Every failure is a `SidegateError`."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None):
        headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        self._url = url
        try:
            self._http = httpx.Client(
                base_url=url,
                headers=[(name.encode(), value) for name, value in headers.items()],
                timeout=httpx.Timeout(None, connect=10),
            )
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url} is not a URL: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def generate(self, content: str, context: str = "", **options: Any) -> Done:
        body = {"content": content, "context": context, **options, "stream": False}
        with self._call("POST", "/generate", body) as response:
            return Done.model_validate_json(response.read())

    def stream(self, content: str, context: str = "", **options: Any) -> Iterator[Token | Done]:
        """Each token, then the `Done`. A stream that is cut short raises."""
        body = {"content": content, "context": context, **options, "stream": True}
        with self._call("POST", "/generate", body) as response:
            for event, data in _events(response):
                if event == "error":
                    raise _failure(data, 500)
                if event == "done":
                    yield Done.model_validate_json(data)
                    return
                yield Token.model_validate_json(data)
        raise Unavailable("The server closed the stream before the answer was complete.")

    def ablate(self, content: str, context: str = "", **options: Any) -> Ablation:
        body = {"content": content, "context": context, **options}
        with self._call("POST", "/ablate", body) as response:
            return Ablation.model_validate_json(response.read())

    def info(self) -> Info:
        with self._call("GET", "/info", None) as response:
            return Info.model_validate_json(response.read())

    @contextmanager
    def _call(self, method: str, path: str, body: object) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, json=body) as response:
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
