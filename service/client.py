"""Clients for the HTTP API. Every failure is a `SidegateError`."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from service.errors import InvalidInput, SidegateError, Unavailable
from service.options import DEFAULT_URL, ROUTING_HEADER
from service.schemas import Ablation, Done, ErrorBody, Info, Token

Result = TypeVar("Result", bound=BaseModel)
# A proxy from the environment could not reach this machine, and would see the keys.
_DIRECT = dict.fromkeys(f"all://{host}" for host in ("127.0.0.1", "localhost", "[::1]"))


class Connection:
    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None):
        self._url = url
        with _explained(url):
            self._http = httpx.Client(**_settings(url, api_key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def _fetch(self, result: type[Result], method: str, path: str, **request: Any) -> Result:
        with self._call(method, path, **request) as response:
            return result.model_validate_json(response.read())

    @contextmanager
    def _call(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        with _explained(self._url), self._http.stream(method, path, **request) as response:
            if not response.is_success:
                raise _failure(response.read(), response.status_code)
            yield response


class Client(Connection):
    """Keyword options are the request's fields."""

    def generate(self, content: str, context: str = "", **options: Any) -> Done:
        request = _request(content, context, options | {"stream": False})
        return self._fetch(Done, "POST", "/generate", **request)

    def stream(self, content: str, context: str = "", **options: Any) -> Iterator[Token | Done]:
        """Each token, then the `Done`. A stream that is cut short raises."""
        request, events = _request(content, context, options | {"stream": True}), _Events()
        with self._call("POST", "/generate", **request) as response:
            for chunk in response.iter_bytes():
                yield from events.tokens(chunk)
        yield events.done()

    def ablate(self, content: str, context: str = "", **options: Any) -> Ablation:
        return self._fetch(Ablation, "POST", "/ablate", **_request(content, context, options))

    def info(self) -> Info:
        return self._fetch(Info, "GET", "/info")


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None):
        self._url = url
        with _explained(url):
            self._http = httpx.AsyncClient(**_settings(url, api_key))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def generate(self, content: str, context: str = "", **options: Any) -> Done:
        request = _request(content, context, options | {"stream": False})
        return await self._fetch(Done, "POST", "/generate", **request)

    async def stream(
        self, content: str, context: str = "", **options: Any
    ) -> AsyncGenerator[Token | Done]:
        request, events = _request(content, context, options | {"stream": True}), _Events()
        async with self._call("POST", "/generate", **request) as response:
            async for chunk in response.aiter_bytes():
                for token in events.tokens(chunk):
                    yield token
        yield events.done()

    async def ablate(self, content: str, context: str = "", **options: Any) -> Ablation:
        return await self._fetch(Ablation, "POST", "/ablate", **_request(content, context, options))

    async def info(self) -> Info:
        return await self._fetch(Info, "GET", "/info")

    async def _fetch(self, result: type[Result], method: str, path: str, **request: Any) -> Result:
        async with self._call(method, path, **request) as response:
            return result.model_validate_json(await response.aread())

    @asynccontextmanager
    async def _call(self, method: str, path: str, **request: Any) -> AsyncIterator[httpx.Response]:
        with _explained(self._url):
            async with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    raise _failure(await response.aread(), response.status_code)
                yield response


class _Events:
    """Reads /generate's stream. httpx's `iter_lines` would also break at U+2028 and U+0085."""

    def __init__(self) -> None:
        self._pending = b""
        self._done: Done | None = None

    def tokens(self, chunk: bytes) -> Iterator[Token]:
        *blocks, self._pending = (self._pending + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.partition(b": ")[::2] for line in block.split(b"\n"))
            match fields.get(b"event"):
                case b"token":
                    yield Token.model_validate_json(fields[b"data"])
                case b"done":
                    self._done = Done.model_validate_json(fields[b"data"])
                case b"error":
                    raise _failure(fields[b"data"], 500)

    def done(self) -> Done:
        if self._done is None:
            raise Unavailable("The server closed the stream before the answer was complete.")
        return self._done


def _settings(url: str, api_key: str | None) -> dict[str, Any]:
    if api_key and not api_key.strip().isprintable():  # httpx's own error would quote the key.
        raise InvalidInput("The key holds a line break or another control character.")
    return {
        "base_url": url,
        "headers": [(b"Authorization", f"Bearer {api_key}".strip().encode())] if api_key else [],
        "timeout": httpx.Timeout(None, connect=10),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
        "mounts": _DIRECT,
    }


def _request(content: str, context: str, options: dict[str, Any]) -> dict[str, Any]:
    digest = hashlib.sha256(ascii(context).encode()).hexdigest()[:16]
    headers = {ROUTING_HEADER: digest} if context else {}
    return {"json": {"content": content, "context": context, **options}, "headers": headers}


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InvalidInput(f"{url} is not a server's URL: {error}") from error
    except httpx.TransportError as error:
        message = f"No whole answer from {url} ({error}). Is `sidegate serve` running there?"
        raise Unavailable(message) from error
    except ValidationError as error:
        raise Unavailable(f"{url} does not answer like a Sidegate server.") from error
    except ValueError as error:
        raise InvalidInput(f"The request cannot be written as JSON: {error}") from error


def _failure(body: bytes, status: int) -> SidegateError:
    try:
        error = ErrorBody.model_validate_json(body).error
    except ValidationError:
        return SidegateError(f"The server answered with HTTP {status}.", status=status)
    return SidegateError(error.message, code=error.code, status=status)
