"""Times what the plain streams of `sidegate bench` do not show, over HTTP, on the `small` preset.

python -m benchmarks.features
"""

import inspect
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import httpx

from service.bench.baseline import Baseline
from service.bench.load import Texts, time_streams
from service.bench.process import running_server
from service.options import PRESETS
from service.schemas import GenerateRequest

SMALL = PRESETS["small"]
texts = Texts(SMALL.content_model)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def new_instruction(url: str) -> None:
    def first_token(content: str) -> float:
        request = GenerateRequest(content=content, context=f"Return {texts(7)}.", max_new_tokens=1)
        return time_streams(url, [request]).first_token

    document = texts(2000)
    first, again = first_token(document), median(first_token(document) for _ in range(5))
    print(
        f"New instruction, 2,000 tokens: {again:.3f} s against {first:.2f} s, {first / again:.0f}x"
    )


def ablation(url: str) -> None:
    """128 tokens of content and 8 of target, under contexts of 16 that the server has not seen."""
    baseline = Baseline(SMALL.content_model, SMALL.context_model)
    peer = median(
        seconds(lambda: baseline.ablate(texts(16), texts(128), texts(8))) for _ in range(4)
    )
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:

        def ablate(count: int) -> None:
            shared = {"content": texts(128), "target": texts(8)}
            items = [shared | {"context": texts(16)} for _ in range(count)]
            client.post("/ablate", json={"items": items}).raise_for_status()

        for count in (1, 16):
            each = median(seconds(lambda n=count: ablate(n)) for _ in range(4)) / count  # type: ignore[misc]
            print(f"/ablate of {count}: {each:.3f} s each against {peer:.2f} s, {peer / each:.1f}x")


def gaps(url: str) -> None:
    stream = GenerateRequest(
        content=texts(16), context="Be brief.", max_new_tokens=60, ignore_eos=True
    )
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(time_streams, url, [stream])
        time.sleep(0.2)
        read = time_streams(url, [GenerateRequest(content=texts(4000), max_new_tokens=1)])
    longest = max(b - a for a, b in pairwise(running.result().arrivals[0]))
    print(f"4,000 tokens read in {read.first_token:.1f} s; longest gap {longest:.2f} s")


def speculation(url: str, plain_url: str) -> None:
    code = textwrap.dedent(inspect.getsource(textwrap.indent))
    begun = code.replace("prefix", "margin")[:110].rstrip()  # Unled, it writes another function.
    cases: dict[str, dict[str, Any]] = {
        "editing a function": {
            "content": f"{code}\n# With `prefix` renamed to `margin`:\n\n{begun}",
            "template": False,
            "temperature": 0,
        },
        "a story": {"content": "Tell me a long story about a ferry.", "seed": 1},
    }
    for name, fields in cases.items():
        request = GenerateRequest(**fields, context="You are careful.", max_new_tokens=150)
        rates = [
            [time_streams(one, [request]).decoding or 0 for one in (url, plain_url)]
            for _ in range(2)
        ]
        ours, plain = map(median, zip(*rates, strict=True))
        print(f"Guessing, {name}: {ours:.0f} tokens/s against {plain:.0f}, {ours / plain:.2f}x")


def options(url: str) -> None:
    words = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 40}
    cases: dict[str, dict[str, Any]] = {
        "plain sampling": {},
        "top_k, top_p and min_p": {"top_k": 50, "top_p": 0.9, "min_p": 0.05},
        "top_p": {"top_p": 0.9},
        "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
        "20 top_logprobs": {"top_logprobs": 20},
        "a JSON schema": {"json_schema": words, "ignore_eos": False},
    }
    usual: dict[str, Any] = {"context": "Be brief.", "max_new_tokens": 32, "ignore_eos": True}
    for name, fields in cases.items():
        rates = [
            time_streams(
                url, [GenerateRequest(content=texts(8), **usual | fields) for _ in range(n)]
            ).decoding
            for n in (1, 10)
        ]
        print(f"Decoding, {name}: {rates[0]:.0f} tokens/s for 1 stream, {rates[1]:.0f} for 10")


def main() -> None:
    command = [sys.executable, "-m", "service", "--help"]
    helped = median(seconds(lambda: subprocess.check_output(command)) for _ in range(5))
    print(f"--help: {helped:.2f} s")
    start = time.perf_counter()
    with running_server() as (url, _):
        print(f"A warm start: {time.perf_counter() - start:.1f} s")
        for measure in (new_instruction, gaps, ablation):
            measure(url)
        with running_server("--no-speculate") as (plain_url, _):
            speculation(url, plain_url)
            options(plain_url)


if __name__ == "__main__":
    main()
