"""The context cache: each context is encoded once per gate."""

from cachetools import LRUCache

from service.engine.jobs import Bound, Steer
from service.model.features import read_features
from service.model.memory import Memory, find_overlap
from service.model.pair import ModelPair


class ContextCache:
    """Keyed by the digest of the gate's weights, not its name. It lives as long as its models."""

    def __init__(self, models: ModelPair, capacity: int):
        self._models = models
        self._memories: LRUCache[tuple[str, str], Memory] = LRUCache(capacity, lambda m: m.nbytes)

    def bind(self, steer: Steer, prompt: list[int]) -> Bound:
        key = steer.checkpoint.manifest.weights_sha256, steer.text
        memory = found = self._memories.get(key)
        if memory is None:
            gate, content = steer.checkpoint.gate, self._models.content
            features = read_features(
                content, self._models.context, gate.config.design, [steer.text]
            )
            memory = gate.encode(features, content.decoder.embed)
            if memory.nbytes <= self._memories.maxsize:
                self._memories[key] = memory
        return Bound(memory, find_overlap(memory.tokens, prompt), cached=found is not None)
