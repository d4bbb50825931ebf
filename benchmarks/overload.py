"""Ten times the requests that the `small` server has room for, each on a new connection.

python -m benchmarks.overload [--seconds 3]
"""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import quantiles
from urllib.parse import urlsplit

import httpx
import typer
import uvloop

from service.bench.load import WORKLOADS, Texts
from service.bench.process import running_server
from service.options import PRESETS, EngineOptions


async def flood(url: str, bodies: list[bytes], seconds: float) -> list[tuple[bytes, float]]:
    """Each response's head, and the seconds from sending to it. An HTTP library's own pool would
    take longer than the server."""
    address, writers = urlsplit(url), []

    async def send(body: bytes) -> tuple[bytes, float]:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writers.append(writer)  # The accepted requests keep the engine busy.
        head = "POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        start = time.perf_counter()
        return await reader.readuntil(b"\r\n\r\n"), time.perf_counter() - start

    async def after(delay: float, body: bytes) -> tuple[bytes, float]:
        await asyncio.sleep(delay)
        return await send(body)

    return await asyncio.gather(
        *(after(seconds * n / len(bodies), b) for n, b in enumerate(bodies))
    )


def probe(url: str, seconds: float) -> list[float]:
    times, end = [], time.monotonic() + seconds
    with httpx.Client(trust_env=False, headers={"Connection": "close"}) as client:
        while time.monotonic() < end:
            times.append(client.get(f"{url}/health").raise_for_status().elapsed.total_seconds())
            time.sleep(0.02)
    return times


def describe(seconds: list[float]) -> str:
    cuts = quantiles(seconds, n=100, method="inclusive")
    return (
        f"median {cuts[49] * 1e3:.0f} ms, 99% {cuts[98] * 1e3:.0f}, most {max(seconds) * 1e3:.0f}"
    )


def main(seconds: float = 3) -> None:
    texts = Texts(PRESETS["small"].content_model)
    requests = texts.requests(WORKLOADS["small"], texts(16), 10 * EngineOptions().capacity)
    with ProcessPoolExecutor(1) as pool:
        pool.submit(int).result()
        with running_server() as (url, _):
            health = pool.submit(probe, url, seconds + 1)
            bodies = [one.model_dump_json().encode() for one in requests]
            answers = uvloop.run(flood(url, bodies, seconds))
            print("/health:", describe(health.result()))
    refused = [at for head, at in answers if b" 429 " in head and b"retry-after" in head]
    accepted = sum(b" 200 " in head for head, _ in answers)
    print(f"Of {len(answers)}, {accepted} got 200 and {len(refused)} got 429:", describe(refused))


if __name__ == "__main__":
    typer.run(main)
