"""The `small` preset over HTTP with its gate on, beside llama.cpp on the bare content model.

    python -m benchmarks.llamacpp LLAMA_BATCHED_BENCH MODEL_Q4_0_GGUF

Build llama.cpp for this CPU (GGML_NATIVE=ON): generic builds are several times slower.
"""

import json
import subprocess
from pathlib import Path
from statistics import median

import torch
import typer

from service.bench.load import WORKLOADS, Texts, time_streams
from service.bench.process import running_server
from service.options import PRESETS

WORKLOAD, SMALL = WORKLOADS["small"], PRESETS["small"]


def time_peer(program: Path, model: Path, streams: int) -> float:
    """Output tokens a second, end to end, in process. It runs twice, and the second counts."""
    sizes = {
        "-npp": WORKLOAD.content_tokens,
        "-ntg": WORKLOAD.new_tokens,
        "-npl": f"{streams},{streams}",
    }
    options = sizes | {
        "-m": model,
        "-c": 4096,
        "-t": torch.get_num_threads(),
        "--output-format": "jsonl",
    }
    command = [str(part) for part in (program, *(x for pair in options.items() for x in pair))]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    result = json.loads([line for line in lines if line.startswith("{")][-1])
    return streams * WORKLOAD.new_tokens / (result["t_pp"] + result["t_tg"])


def main(program: Path, model: Path, quantization: str = "auto", rounds: int = 5) -> None:
    texts, context = Texts(SMALL.content_model), Texts(SMALL.context_model)(WORKLOAD.context_tokens)
    with running_server(f"--quantization={quantization}") as (url, _):
        for streams in WORKLOAD.streams:
            time_streams(url, texts.requests(WORKLOAD, context, streams))
            pairs = [
                (
                    time_streams(url, texts.requests(WORKLOAD, context, streams)).end_to_end,
                    time_peer(program, model, streams),
                )
                for _ in range(rounds)
            ]
            ours, peer = map(median, zip(*pairs, strict=True))
            ratio = median(a / b for a, b in pairs)
            print(
                f"{streams} streams: {ours:.1f} tokens/s against {peer:.1f}, {ratio:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
