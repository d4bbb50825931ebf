"""`sidegate ablate`."""

from typing import Annotated

from service.cli import shared
from service.cli.shared import option
from service.options import DEFAULT_URL


def ablate(
    content: shared.Content,
    context: shared.Context = "",
    target: Annotated[
        str | None, option("target", "The answer to score; else the content.")
    ] = None,
    decoy_context: Annotated[str | None, option("decoy-context", "The control.")] = None,
    template: shared.Template = True,
    context_mode: shared.ContextMode = "gate",
    gate: shared.GateName = None,
    url: shared.Url = DEFAULT_URL,
    api_key: shared.ApiKey = None,
    json: shared.Json = False,
) -> None:
    """Measure what a context contributes, on a running server."""
    from service.client import Client

    with Client(url, api_key) as client:
        result = client.ablate(
            shared.read_content(content),
            context,
            target=target,
            decoy_context=decoy_context,
            template=template,
            context_mode=context_mode,
            gate=gate,
        )
    if json:
        print(result.model_dump_json(indent=2))
        return
    print(f"loss with the context  {result.loss_with_context:7.3f}")
    print(f"loss without it        {result.loss_without_context:7.3f}")
    if result.loss_with_decoy_context is not None:
        print(f"loss with a decoy      {result.loss_with_decoy_context:7.3f}")
    print(f"contribution           {result.contribution_pct:6.1f}%")
