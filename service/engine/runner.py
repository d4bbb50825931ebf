"""Runs one step on the device: the forward pass, then sampling and scoring."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from service.engine.batch import Batch, Batcher, Step, is_decoding
from service.engine.graphs import CudaCapture, Graphs, Outputs
from service.engine.jobs import AnyJob, Generation, Row
from service.engine.kv_cache import KVCache, PagedAttention
from service.engine.pages import PAGE_SIZE
from service.engine.sampler import Choice, choose
from service.engine.scheduler import Work
from service.model.content import ContentModel
from service.model.placement import download
from service.model.steering import Steering

_STEADY = 2  # Steps with the same jobs, after which the next is likely to have them too.


@dataclass(frozen=True)
class _Launched:
    """A step that the device may still be computing."""

    identity: list[tuple[int, int, int, int]]
    spans: list[slice]
    tokens: Tensor
    wait: Callable[[], list[list[float]]]


class Runner:
    """Serves one content model.

    With graphs it starts the likely next step before the host has read this one's tokens, so the
    device never waits. A step that was started in vain only wrote what a real one would.
    """

    def __init__(self, model: ContentModel, cache: KVCache):
        self._decoder, self._cache, self._batcher = model.decoder, cache, Batcher(model)
        self.graphs = Graphs(CudaCapture()) if model.decoder.device.type == "cuda" else None
        self._ahead: _Launched | None = None
        self._last: list[int] = []
        self._steady = 0

    def run(self, step: Step) -> dict[AnyJob, list[Row]]:
        """It changes no job, so a step that fails can be run again."""
        launched, self._ahead = self._ahead, None
        if launched is None or launched.identity != _identity(step):
            launched = self._launch(step)
        serials = [work.sequence.serial for work in step]
        self._steady, self._last = (self._steady + 1) * (serials == self._last), serials
        if self.graphs and self._steady >= _STEADY and all(map(_goes_on, step)):
            following = [replace(work, start=work.stop, stop=work.stop + 1) for work in step]
            self._ahead = self._launch(following, launched.tokens)
        rows = [Row(int(row[1]), row[2], row[0], row[3:]) for row in launched.wait()]
        return {work.sequence: rows[span] for work, span in zip(step, launched.spans, strict=True)}

    def _launch(self, step: Step, tokens: Tensor | None = None) -> _Launched:
        graphs = self.graphs if all(map(is_decoding, step)) else None
        batch, spans = self._batcher.build(step, padded=graphs is not None)
        if tokens is not None:
            batch.tokens.copy_(tokens)
        logits, gates = graphs.run(self.forward, batch) if graphs else self.forward(batch)
        choices: list[Choice] = [0] * batch.answers
        for work in step:
            job = work.sequence
            choices[spans[job]] = map(job.choice, range(work.answer_start, work.stop))
        chosen = choose(logits, choices)
        wait = download(torch.cat([gates[:, None], chosen], dim=1))
        return _Launched(
            _identity(step), [spans[work.sequence] for work in step], chosen[:, 0], wait
        )

    def forward(self, batch: Batch) -> Outputs:
        """Logits and mean gate values at the answer positions. It never waits for the host."""
        steering = [Steering(*group, batch.tokens) for group in batch.steered]
        decoder = self._decoder
        attention = PagedAttention(self._cache, decoder, batch.places, steering)
        x = decoder.run(decoder.embed(batch.tokens), attention, steering, through=attention.through)
        logits = decoder.logits(x[: batch.answers], steering)
        gates = logits.new_zeros(len(logits))
        for one in steering:
            gates[one.rows] = one.openings
        return logits, gates


def _identity(step: Step) -> list[tuple[int, int, int, int]]:
    return [(w.sequence.serial, w.sequence.admissions, w.start, w.stop) for w in step]


def _goes_on(work: Work[AnyJob]) -> bool:
    """Whether the job will probably decode one more token, with no guesses, in a page it has."""
    job = work.sequence
    if not (isinstance(job, Generation) and is_decoding(work) and work.stop == len(job.tokens)):
        return False
    return work.stop < min(job.length, len(job.pages) * PAGE_SIZE) and job.runs_ahead
