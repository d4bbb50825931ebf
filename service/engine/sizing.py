"""Shares the device's memory between weights and caches."""

import torch

from service.engine.batch import STACK_BYTES
from service.engine.kv_cache import bytes_per_token
from service.engine.pages import PAGE_SIZE, pages_for
from service.errors import InvalidInput
from service.machine import available_memory
from service.model.pair import ModelPair
from service.options import EngineOptions

_CPU_CACHE_BYTES = 2 << 30
_LONG_INSTRUCTION = 2048


def kv_pages(models: ModelPair, options: EngineOptions) -> int:
    """Leaves room for a second content model, unless that would halve the cache."""
    decoder = models.content.decoder
    page_bytes = PAGE_SIZE * bytes_per_token(decoder)
    room = _room(models, options, held=decoder.nbytes)
    usual = room - decoder.nbytes * 9 // 8
    usual = usual if usual > room // 2 else room
    if decoder.device.type == "cpu":  # Other programs need this memory too.
        wanted = max(_CPU_CACHE_BYTES, page_bytes * pages_for(decoder.window + _LONG_INSTRUCTION))
        usual = min(usual, wanted, available_memory() // 2)

    most = options.max_running * 2 * pages_for(decoder.window)
    pages = pages_for(options.kv_tokens or 0) or min(usual // page_bytes, most)
    if not 0 < pages <= room // page_bytes:
        raise InvalidInput(
            f"The KV cache does not fit: beside the weights and working memory, {decoder.device} "
            f"has {max(room, 0) / 1e9:.2f} GB left. Raise --max-memory, lower --kv-tokens, or "
            "move the context model with --context-device."
        )
    return pages


def fits_another(models: ModelPair, options: EngineOptions, resident: int, kv_tokens: int) -> bool:
    """Whether a content model like the current one can load beside the `resident` bytes of them."""
    decoder = models.content.decoder
    held = resident + kv_tokens * bytes_per_token(decoder)
    return decoder.nbytes <= _room(models, options, held)


def _room(models: ModelPair, options: EngineOptions, held: int) -> int:
    """Bytes to spare, when content models and the KV cache already hold `held`."""
    device, working = models.content.decoder.device, options.context_cache_bytes
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        free, working = free - total // 20, working + 2 * STACK_BYTES  # Contexts and activations.
    else:
        free = available_memory()
    if options.max_memory is not None:
        beside = models.context.nbytes if models.context.placement.device == device else 0
        free = min(free, options.max_memory - held - beside)
    return free - working
