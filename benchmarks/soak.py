"""Many clients of every kind on a real server, while its content model is swapped.

    python -m benchmarks.soak --minutes 15

The models are tiny, random and unquantised, so that requests are many and each answer can be held
to the one that it gets alone. The KV cache is small enough to run out.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.forks import with_noise
from benchmarks.random_models import make_tokenizer, save, save_random_gate, tiny_model
from service.admin_client import AdminClient
from service.bench.load import Texts
from service.bench.process import running_server
from service.client import AsyncClient
from service.errors import SidegateError
from service.model.pair import ModelPair
from service.options import ModelOptions
from service.schemas import Done

_DRIFT = 2e-3


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    """Resident bytes each second, without mapped files, which the system reclaims at will."""
    longest_wait: float = 0
    pages_left: int = 0


def requests(texts: Texts, count: int) -> list[dict[str, Any]]:
    documents = [texts(random.choice([3, 20, 60, 250])) for _ in range(count // 2)]
    contexts = ["", *(texts(random.randint(2, 40)) for _ in range(count // 4))]
    extras: list[dict[str, Any]] = [{}, {}, {"top_p": 0.9}, {"frequency_penalty": 0.5}]
    each: list[dict[str, Any]] = []
    for seed in range(count):
        sampled = {"max_new_tokens": random.choice([1, 8, 30, 120]), "seed": seed, "logprobs": True}
        own = sampled | random.choice(extras) if seed % 5 else {"target": texts(6)}
        each.append(own | {"content": random.choice(documents), "context": random.choice(contexts)})
    return each


async def ask(client: AsyncClient, request: dict[str, Any], manner: str) -> tuple[str, list[float]]:
    """The content model that answered, and each token's score. One who leaves gets neither."""
    if "target" in request:
        result = await client.ablate(**request)
        return result.checkpoints.content, [token.loss_with_context for token in result.tokens]
    if manner == "plain":
        done = await client.generate(**request)
        return done.checkpoints.content, [token.logprob or 0 for token in done.tokens or ()]
    scores: list[float] = []
    async with aclosing(client.stream(**request)) as events:
        async for event in events:
            if isinstance(event, Done):
                return event.checkpoints.content, scores
            scores.append(event.logprob or 0)
            if manner == "leaves":
                break
            if manner == "stalls" and len(scores) == 1:
                await asyncio.sleep(random.uniform(0, 5))
    return "", []


async def load(
    url: str, pid: int, pool: list[dict[str, Any]], clients: int, seconds: float
) -> Outcome:
    outcome, expected = Outcome(), dict[tuple[str, int], list[float]]()

    async def visit(client: AsyncClient) -> None:
        number = random.randrange(len(pool))
        manner = random.choice(["plain", "streams", "streams", "leaves", "stalls", "gives up"])
        start = time.monotonic()
        try:
            async with asyncio.timeout(random.uniform(0, 0.5) if manner == "gives up" else None):
                model, scores = await ask(client, pool[number], manner)
        except TimeoutError:
            model = ""
        except SidegateError as error:
            outcome.faults.append(f"{error.status} {error}")
            return
        outcome.counts["ablation" if "target" in pool[number] else manner] += 1
        outcome.longest_wait = max(outcome.longest_wait, time.monotonic() - start)
        if model:
            alone = expected[model, number]
            outcome.counts["compared"] += 1
            if len(alone) != len(scores) or any(
                abs(a - b) > _DRIFT for a, b in zip(alone, scores, strict=True)
            ):
                outcome.faults.append(f"Request {number} got {scores}, and alone {alone}")

    async def visit_on(client: AsyncClient) -> None:
        while time.monotonic() < end:
            await visit(client)

    async def swap_on(admin: AdminClient) -> None:
        while time.monotonic() < end:
            await asyncio.to_thread(admin.rollback)
            outcome.counts["swaps"] += 1
            await asyncio.sleep(min(seconds / 4, 20))

    async def watch() -> None:
        while time.monotonic() < end:
            held = psutil.Process(pid).memory_info()
            outcome.memory.append(held.rss - held.shared)
            await asyncio.sleep(1)

    async with AsyncClient(url) as client:
        with AdminClient(url, "soak") as admin:
            for name in ("startup", "fork"):
                admin.activate(name)
                for number, request in enumerate(pool):
                    model, scores = await ask(client, request, "plain")
                    expected[model, number] = scores
            end = time.monotonic() + seconds
            await asyncio.gather(
                watch(), swap_on(admin), *(visit_on(client) for _ in range(clients))
            )
        await asyncio.sleep(1)
        outcome.pages_left = (await client.info()).load.kv_pages_used
    return outcome


def soak(seconds: float, clients: int = 64, distinct: int = 300, seed: int = 0) -> Outcome:
    random.seed(seed)
    with tempfile.TemporaryDirectory() as scratch:
        root, model = Path(scratch), tiny_model(max_position_embeddings=2048)
        content, fork = save(model, root / "content"), save(with_noise(model, 0.1), root / "fork")
        context = save(tiny_model(seed=1, hidden_size=32), root / "context", make_tokenizer(400))
        save_random_gate(ModelPair.load(ModelOptions(content, context)), "deep", root / "gate")
        models = (
            f"--content-model={content}",
            f"--context-model={context}",
            f"--gate={root / 'gate'}",
        )
        limits = "--quantization=none", f"--kv-tokens={max(64 * clients, 1024)}", "--admin-key=soak"
        with running_server(*models, *limits) as (url, process):
            with AdminClient(url, "soak") as admin:
                admin.publish(fork, "fork")
            outcome = asyncio.run(
                load(url, process.pid, requests(Texts(content), distinct), clients, seconds)
            )
            counted = httpx.get(f"{url}/metrics", trust_env=False).text
    for sample in (s for family in text_string_to_metric_families(counted) for s in family.samples):
        if sample.name == "sidegate_num_preemptions_total":
            outcome.counts["preemptions"] = int(sample.value)
        if sample.labels.get("status", "").startswith("5"):
            outcome.faults.append(str(sample))
    return outcome


def main(minutes: float = 15, seed: int = 0) -> None:
    outcome = soak(60 * minutes, seed=seed)
    size = len(outcome.memory) // 5
    fifths = [median(outcome.memory[n * size : (n + 1) * size]) / 1e6 for n in range(5)]
    print(dict(outcome.counts), f"Longest request: {outcome.longest_wait:.1f} s", sep="\n")
    print("Resident MB in each fifth:", *(f"{one:.0f}" for one in fifths))
    print(f"KV pages not returned: {outcome.pages_left}. Faults: {len(outcome.faults)}")
    print(*outcome.faults[:5], sep="\n")
    raise typer.Exit(bool(outcome.faults or outcome.pages_left or max(fifths) > 1.05 * min(fifths)))


if __name__ == "__main__":
    typer.run(main)
