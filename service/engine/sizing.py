"""Sizes the KV cache from the memory that the models leave."""

import psutil
import torch

from service.engine.batch import STACK_BYTES
from service.engine.kv_cache import bytes_per_token
from service.engine.pages import PAGE_SIZE, pages_for
from service.errors import InvalidInput
from service.model.pair import ModelPair
from service.options import EngineOptions

_CPU_CACHE_BYTES = 2 << 30


def kv_pages(models: ModelPair, options: EngineOptions) -> int:
    decoder = models.content.decoder
    page_bytes = PAGE_SIZE * bytes_per_token(decoder)
    if decoder.device.type == "cuda":
        torch.cuda.empty_cache()
        working = options.context_cache_bytes + 2 * STACK_BYTES  # Contexts and activations.
        room = int(torch.cuda.mem_get_info(decoder.device)[0] * 0.9) - working
        usual = room
    else:
        working = options.context_cache_bytes
        room = psutil.virtual_memory().available - working
        usual = min(room // 2, max(_CPU_CACHE_BYTES, page_bytes * pages_for(decoder.window)))

    if options.max_memory is not None:
        beside = models.context.placement.device == decoder.device
        weights = decoder.nbytes + beside * models.context.nbytes
        room = min(room, options.max_memory - weights - working)
        if room < page_bytes:
            raise InvalidInput(
                f"--max-memory leaves no room for the KV cache: the weights take "
                f"{weights / 1e9:.1f} GB and working memory {working / 1e9:.1f} GB."
            )
    most = options.max_running * pages_for(decoder.window)
    pages = pages_for(options.kv_tokens or 0) or min(min(room, usual) // page_bytes, most)
    if not 0 < pages <= room // page_bytes:
        raise InvalidInput(
            f"The KV cache does not fit: {max(room, 0) / 1e9:.1f} GB is free on {decoder.device}. "
            "Lower --kv-tokens, or move the context model with --context-device."
        )
    return pages
