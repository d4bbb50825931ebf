"""Sends concurrent streams to a server, and times their tokens."""

import asyncio
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import httpx
from transformers import AutoTokenizer

from service.errors import SidegateError
from service.model import pretrained
from service.model.tokenizer import Tokenizer
from service.schemas import GenerateRequest
from service.training.recipe.lexicon import whole_words

TEMPERATURE = 0.7


@dataclass(frozen=True)
class Workload:
    content_tokens: int
    context_tokens: int
    new_tokens: int
    streams: tuple[int, ...]


WORKLOADS = {
    "small": Workload(128, 128, 64, (1, 8)),
    "code": Workload(512, 256, 128, (1, 8, 32, 64)),
}


class Texts:
    """Random words of one token each. No cache has seen them, and no guess can foretell them."""

    def __init__(self, model: str):
        self._words = whole_words(Tokenizer(model, pretrained.load(AutoTokenizer, model)))

    def __call__(self, tokens: int) -> str:
        return "the" + "".join(f" {word}" for word in random.choices(self._words, k=tokens - 1))

    def requests(self, workload: Workload, context: str, streams: int) -> list[GenerateRequest]:
        return [
            GenerateRequest(
                content=self(workload.content_tokens),
                context=context,
                template=False,
                max_new_tokens=workload.new_tokens,
                temperature=TEMPERATURE,
                ignore_eos=True,
            )
            for _ in range(streams)
        ]


@dataclass(frozen=True)
class Timing:
    arrivals: Sequence[Sequence[float]]
    """When each stream's tokens came, in seconds from the start."""

    @property
    def end_to_end(self) -> float:
        """Output tokens a second."""
        return sum(map(len, self.arrivals)) / max(times[-1] for times in self.arrivals)

    @property
    def decoding(self) -> float | None:
        """The same while every stream is past its prompt, if they ever all are at once."""
        start, stop = max(times[0] for times in self.arrivals), min(t[-1] for t in self.arrivals)
        tokens = sum(start < at <= stop for times in self.arrivals for at in times)
        return tokens / (stop - start) if stop > start else None

    @property
    def first_token(self) -> float:
        return median(times[0] for times in self.arrivals)


def time_streams(url: str, requests: Sequence[GenerateRequest]) -> Timing:
    """Send all the requests at once. The key is the one that a server started here inherits."""

    async def read(
        client: httpx.AsyncClient, request: GenerateRequest, start: float
    ) -> list[float]:
        times: list[float] = []
        last = ""
        async with client.stream("POST", "/generate", json=request.model_dump()) as response:
            async for line in response.aiter_lines():
                if line == "event: token":
                    times.append(time.perf_counter() - start)
                elif line and last != "event: done":
                    last = line
        if last != "event: done":
            raise SidegateError(f"A request of the benchmark failed: {last}")
        return times

    async def read_all() -> Timing:
        headers = {"Authorization": f"Bearer {os.environ.get('SIDEGATE_API_KEY', '-')}"}
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(
            base_url=url, headers=headers, limits=limits, timeout=None, trust_env=False
        ) as client:
            start = time.perf_counter()
            return Timing(await asyncio.gather(*(read(client, one, start) for one in requests)))

    return asyncio.run(read_all())
