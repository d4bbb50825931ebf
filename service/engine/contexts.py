"""The context cache: each context is encoded once per gate, content model and caller."""

from collections.abc import Iterable

from cachetools import LRUCache

from service.engine.jobs import AnyJob, Bound, Steer
from service.model.content import ContentModel
from service.model.context import ContextModel
from service.model.features import read_features
from service.model.memory import Memory
from service.store.gates import Checkpoint

_Key = tuple[bytes, str, str, str]


class ContextCache:
    """Keyed by the weights behind an entry, never by their names."""

    def __init__(self, context_model: ContextModel, capacity: int):
        self._context_model = context_model
        self._memories: LRUCache[_Key, Memory] = LRUCache(capacity, lambda memory: memory.nbytes)

    def bind(self, jobs: Iterable[AnyJob]) -> None:
        """Give the steered jobs their memories, reading new contexts together."""
        unbound = [(job, job.steer) for job in jobs if job.steer and not job.bound]
        keys = [_key(job, steer) for job, steer in unbound]
        known = {key: self._memories[key] for key in keys if key in self._memories}
        new: dict[tuple[ContentModel, Checkpoint], dict[_Key, str]] = {}
        for key, (job, steer) in zip(keys, unbound, strict=True):
            if key not in known:
                new.setdefault((job.model, steer.checkpoint), {})[key] = steer.text
        fresh = {}
        for (model, checkpoint), texts in new.items():
            gate = checkpoint.gate
            features = read_features(
                model, self._context_model, gate.config.design, [*texts.values()]
            )
            for key, states in zip(texts, features, strict=True):
                fresh[key] = known[key] = gate.encode([states])
                if known[key].nbytes <= self._memories.maxsize:
                    self._memories[key] = known[key]
        for key, (job, steer) in zip(keys, unbound, strict=True):
            memory = steer.checkpoint.gate.add_words(
                known[key], [steer.words], job.model.decoder.embed
            )
            job.bound = Bound(memory, cached=fresh.pop(key, None) is None)

    def keep_only(self, models: set[bytes]) -> None:
        """Drop the entries of content models that are gone."""
        for key in [key for key in self._memories if key[0] not in models]:
            del self._memories[key]


def _key(job: AnyJob, steer: Steer) -> _Key:
    return job.model.key, steer.checkpoint.manifest.weights_sha256, job.caller, steer.text
