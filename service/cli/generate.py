"""`sidegate generate`."""

import json as jsonlib
from pathlib import Path
from typing import Annotated, Any

from service.cli import inputs, shared
from service.cli.shared import option
from service.errors import InvalidInput
from service.options import DEFAULT_URL


def generate(
    content: shared.Content = None,
    context: shared.Context = "",
    max_new_tokens: Annotated[int | None, option("max-new-tokens", "256 by default.")] = None,
    temperature: Annotated[float | None, option("temperature", "0.7; 0 is greedy.")] = None,
    top_k: Annotated[int | None, option("top-k", "Keep the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, option("top-p", "Keep this much probability.")] = None,
    min_p: Annotated[float | None, option("min-p", "As a share of the likeliest token.")] = None,
    presence_penalty: Annotated[float | None, option("presence-penalty", "-2 to 2.")] = None,
    frequency_penalty: Annotated[float | None, option("frequency-penalty", "-2 to 2.")] = None,
    repetition_penalty: Annotated[float | None, option("repetition-penalty", "1 is none.")] = None,
    json_schema: Annotated[
        Path | None, option("json-schema", "A file; the answer conforms.")
    ] = None,
    seed: Annotated[int | None, option("seed", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, option("stop", "Ends the answer; may be repeated.")] = None,
    template: shared.Template = True,
    context_mode: shared.ContextMode = "gate",
    gate: shared.GateName = None,
    source: shared.Input = None,
    output: shared.Output = None,
    concurrency: shared.Concurrency = 32,
    url: shared.Url = DEFAULT_URL,
    api_key: shared.ApiKey = None,
    json: shared.Json = False,
) -> None:
    """Stream an answer from a running server, or answer a file of requests."""
    from service.client import Client
    from service.schemas import Token

    given: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
        "json_schema": _read_schema(json_schema) if json_schema else None,
        "context": context,
        "seed": seed,
        "stop": stop,
        "template": template,
        "context_mode": context_mode,
        "gate": gate,
    }
    options = {name: value for name, value in given.items() if value is not None}
    if source or output:
        server = url, api_key, concurrency
        inputs.run_batch("generate", content, (source, output), options, server, json)
        return
    with Client(url, api_key) as client:
        for event in client.stream(inputs.read_content(content), **options):
            if isinstance(event, Token):
                print("" if json else event.text, end="", flush=True)
                continue
            print(event.model_dump_json(indent=2) if json else "")
            if event.finish_reason == "length" and not json:
                shared.note("The answer stopped at --max-new-tokens.")


def _read_schema(path: Path) -> object:
    try:
        return jsonlib.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidInput(f"{path} is not JSON: {error}") from error
