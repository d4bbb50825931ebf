"""`sidegate ablate`."""

from typing import Annotated, Any

from service.cli import inputs, shared
from service.cli.shared import option
from service.options import DEFAULT_URL


def ablate(
    content: shared.Content = None,
    context: shared.Context = "",
    target: Annotated[
        str | None, option("target", "The answer to score; else the content.")
    ] = None,
    decoy_context: Annotated[str | None, option("decoy-context", "The control.")] = None,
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
    """Measure what a context contributes, on a running server, or do so for a file's rows."""
    from service.client import Client

    options: dict[str, Any] = {
        "context": context,
        "target": target,
        "decoy_context": decoy_context,
        "template": template,
        "context_mode": context_mode,
        "gate": gate,
    }
    if source or output:
        server = url, api_key, concurrency
        inputs.run_batch("ablate", content, (source, output), options, server, json)
        return
    with Client(url, api_key) as client:
        result = client.ablate(inputs.read_content(content), **options)
    if json:
        print(result.model_dump_json(indent=2))
        return
    print(f"loss with the context  {result.loss_with_context:7.3f}")
    print(f"loss without it        {result.loss_without_context:7.3f}")
    if result.loss_with_decoy_context is not None:
        print(f"loss with a decoy      {result.loss_with_decoy_context:7.3f}")
    print(f"contribution           {result.contribution_pct:6.1f}%")
