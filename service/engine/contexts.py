"""The context cache: each context is encoded once per gate and content model."""

from cachetools import LRUCache

from service.engine.jobs import AnyJob, Bound
from service.model.context import ContextModel
from service.model.features import read_features
from service.model.memory import Memory, find_overlap

_Key = tuple[bytes, str, str]


class ContextCache:
    """Keyed by the weights behind an entry, never by their names."""

    def __init__(self, context_model: ContextModel, capacity: int):
        self._context_model = context_model
        self._memories: LRUCache[_Key, Memory] = LRUCache(capacity, lambda memory: memory.nbytes)

    def bind(self, job: AnyJob) -> Bound | None:
        if not (steer := job.steer):
            return None
        key = job.model.key, steer.checkpoint.manifest.weights_sha256, steer.text
        memory = found = self._memories.get(key)
        if memory is None:
            gate = steer.checkpoint.gate
            features = read_features(
                job.model, self._context_model, gate.config.design, [steer.text]
            )
            memory = gate.encode(features, job.model.decoder.embed)
            if memory.nbytes <= self._memories.maxsize:
                self._memories[key] = memory
        prompt = job.tokens[: job.boundary + 1]
        return Bound(memory, find_overlap(memory.tokens, prompt), cached=found is not None)

    def keep_only(self, models: set[bytes]) -> None:
        """Drop the entries of content models that are gone."""
        for key in [key for key in self._memories if key[0] not in models]:
            del self._memories[key]
