"""`sidegate bench`."""

from dataclasses import replace
from typing import Annotated

from service.cli import shared
from service.cli.shared import option


def bench(
    preset: shared.Preset = "small",
    content_model: shared.ContentModel = None,
    context_model: shared.ContextModel = None,
    gate: shared.GateFolder = None,
    quantization: shared.QuantizationOption = "auto",
    streams: Annotated[
        list[int] | None, option("streams", "Concurrent streams; may be repeated.", min=1, max=100)
    ] = None,
    content_tokens: Annotated[int | None, option("content-tokens", "Per request.", min=1)] = None,
    new_tokens: Annotated[int | None, option("new-tokens", "Per request.", min=1)] = None,
    rounds: Annotated[int, option("rounds", "Timed rounds, after one to warm up.", min=1)] = 5,
    json: shared.Json = False,
) -> None:
    """Time the server over HTTP, beside a plain 4-bit transformers loop."""
    from service.bench.load import WORKLOADS
    from service.bench.run import run_benchmark

    usual = WORKLOADS[preset]
    workload = replace(
        usual,
        streams=tuple(streams or usual.streams),
        content_tokens=content_tokens or usual.content_tokens,
        new_tokens=new_tokens or usual.new_tokens,
    )
    models = shared.model_options(preset, content_model, context_model)
    arguments = [f"--preset={preset}", f"--quantization={quantization}"]
    arguments += [
        f"--content-model={models.content_model}",
        f"--context-model={models.context_model}",
    ]
    arguments += [f"--gate={gate}"] if gate else []
    report = run_benchmark(models, workload, rounds, arguments, shared.note)
    if json:
        print(report.model_dump_json(indent=2))
        return
    print(f"{report.hardware}; {report.quantization} weights, {report.weight_bytes / 1e9:.2f} GB")
    print(f"{'':24}{'tokens/s':>10}{'speed-up':>10}{'first token':>14}{'decoding':>10}")
    print(f"{'transformers, 4-bit':24}{report.baseline_tokens_per_second:10.1f}")
    for row in report.results:
        label = f"Sidegate, {row.streams} stream{'s' * (row.streams > 1)}"
        figures = f"{row.tokens_per_second:10.1f}{row.speedup:9.1f}x{row.first_token_ms:11.0f} ms"
        print(f"{label:24}{figures}{row.decoding_tokens_per_second or 0:10.1f}")
