"""Decides whether uploaded files are a checkpoint that is safe to load."""

import json
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from service.errors import InvalidInput
from service.model.content import read_config
from service.store.gates import WEIGHTS, load_gate

_MAX_SETTINGS_BYTES = 128 << 20
# With these, transformers would open a file other than the ones that were checked here.
_REDIRECTS = ("transformers_weights", "configuration_files", "fast_tokenizer_files", "gguf_file")


def inspect(folder: Path, name: str) -> tuple[Literal["content", "gate"], dict[str, Any] | None]:
    """The checkpoint's kind and provenance."""
    files = {path.name: path for path in folder.iterdir()}
    for filename, path in files.items():
        if (
            not filename.endswith((".safetensors", ".map"))
            and path.stat().st_size > _MAX_SETTINGS_BYTES
        ):
            raise InvalidInput(f"{filename} is larger than {_MAX_SETTINGS_BYTES} bytes.")
    if WEIGHTS in files:
        return "gate", load_gate(folder).manifest.model_dump(mode="json", exclude={"probes"})

    settings = {filename: _json(path) for filename, path in files.items() if path.suffix == ".json"}
    index = settings.get("model.safetensors.index.json", {}).get("weight_map")
    shards = set(map(str, index.values())) if isinstance(index, dict) else {"model.safetensors"}
    for filename in ("config.json", *sorted(shards), "tokenizer.json"):
        if filename not in files:
            raise InvalidInput(
                f"{name} is neither a gate nor a whole model: it lacks {filename[:100]}."
            )
    for filename in shards | {filename for filename in files if filename.endswith(".safetensors")}:
        try:
            if not filename.endswith(".safetensors"):
                raise SafetensorError("its name has another ending")
            safe_open(files[filename], "pt")
        except SafetensorError as error:
            raise InvalidInput(
                f"{filename} is truncated, or is not safetensors: {error}"
            ) from error
    for filename in ("config.json", "tokenizer_config.json"):
        if keys := [key for key in _REDIRECTS if settings.get(filename, {}).get(key)]:
            raise InvalidInput(f"{filename} points to other files with {keys[0]}; remove that key.")
    read_config(str(folder), name)
    return "content", settings.get("sidegate.json")


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if path.name == "sidegate.json":
            json.dumps(content, ensure_ascii=False).encode()  # It is served back, so no surrogates.
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path.name} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"{path.name} is not a JSON object.")
    return content
