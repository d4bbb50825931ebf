"""`sidegate generate`."""

from typing import Annotated

from service.cli import shared
from service.cli.shared import option
from service.options import DEFAULT_URL


def generate(
    content: shared.Content,
    context: shared.Context = "",
    max_new_tokens: Annotated[int | None, option("max-new-tokens", "256 by default.")] = None,
    temperature: Annotated[float | None, option("temperature", "0.7; 0 is greedy.")] = None,
    top_k: Annotated[int | None, option("top-k", "Keep the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, option("top-p", "Keep this much probability.")] = None,
    seed: Annotated[int | None, option("seed", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, option("stop", "Ends the answer; may be repeated.")] = None,
    template: shared.Template = True,
    context_mode: shared.ContextMode = "gate",
    gate: shared.GateName = None,
    url: shared.Url = DEFAULT_URL,
    api_key: shared.ApiKey = None,
    json: shared.Json = False,
) -> None:
    """Stream an answer from a running server."""
    from service.client import Client
    from service.schemas import Token

    given = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop,
        "template": template,
        "context_mode": context_mode,
        "gate": gate,
    }
    options = {name: value for name, value in given.items() if value is not None}
    with Client(url, api_key) as client:
        for event in client.stream(shared.read_content(content), context, **options):
            if isinstance(event, Token):
                print("" if json else event.text, end="", flush=True)
                continue
            print(event.model_dump_json(indent=2) if json else "")
            if event.finish_reason == "length" and not json:
                shared.note("The answer stopped at --max-new-tokens.")
