"""Does without a model hub that is out of reach. Its client would retry each file for minutes."""

from pathlib import Path

from cachetools.func import ttl_cache
from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache

_PATIENCE_SECONDS = 5


@ttl_cache(ttl=60)
def stand_in(model: str) -> Path | None:
    """The model's folder in the cache, if the hub does not answer. Raises if there is none."""
    url, config = hf_hub_url(model, "config.json"), try_to_load_from_cache(model, "config.json")
    cached = Path(config).parent if isinstance(config, str) else None
    try:
        answer = get_session().head(url, timeout=_PATIENCE_SECONDS * (1 if cached else 12))
    except Exception as error:  # Which HTTP library raises depends on the hub client's version.
        if not cached:
            message = f"it is not in the cache, and {constants.ENDPOINT} is out of reach ({error})"
            raise ConnectionError(message) from error
        return cached
    return cached if answer.status_code >= 500 or answer.status_code == 429 else None
