"""Runs one step on the device: the forward pass, then sampling and scoring."""

from dataclasses import dataclass
from functools import partial

import torch

from service.engine.batch import Batch, Batcher, Step, is_single
from service.engine.graphs import CudaCapture, Graphs, Outputs
from service.engine.jobs import AnyJob, Generation, Scoring
from service.engine.kv_cache import KVCache
from service.engine.sampler import sample
from service.model.decoder import Decoder
from service.model.ragged import Ragged
from service.model.steering import Steering


@dataclass(frozen=True)
class Rows:
    """For each of a job's answer positions in a step: the token that follows, and its figures."""

    tokens: list[int]
    logprobs: list[float]
    gates: list[float]


class Runner:
    """Serves one content model."""

    def __init__(self, decoder: Decoder, cache: KVCache):
        self._decoder, self._cache, self._batcher = decoder, cache, Batcher(decoder)
        self.graphs = Graphs(CudaCapture()) if decoder.device.type == "cuda" else None

    def run(self, step: Step) -> dict[AnyJob, Rows]:
        """It changes no job, so a step that fails can be run again."""
        graphs = self.graphs if all(map(is_single, step)) else None
        batch, spans = self._batcher.build(step, padded=graphs is not None)
        logits, gates = graphs.run(self.forward, batch) if graphs else self.forward(batch)

        given, sampled = [0] * len(logits), {}
        for work in step:
            job, span = work.sequence, spans[work.sequence]
            if isinstance(job, Scoring):
                given[span] = job.answer[work.answer_start - job.boundary :][
                    : span.stop - span.start
                ]
            elif isinstance(job, Generation) and work.stop == len(job.tokens):
                sampled[span.stop - 1] = job
        tokens = torch.tensor(given, dtype=torch.long, device=logits.device)
        if sampled:
            rows, jobs = list(sampled), sampled.values()
            settings, positions = [j.sampling for j in jobs], [len(j.generated) for j in jobs]
            tokens[rows] = sample(logits[rows], settings, positions)
        logprobs = logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
        a, b, c = tokens.tolist(), logprobs.tolist(), gates.tolist()
        return {job: Rows(a[span], b[span], c[span]) for job, span in spans.items()}

    def forward(self, batch: Batch) -> Outputs:
        """Logits and mean gate values. Without chunks it never waits for the host."""
        tokens, positions, slots = batch.inputs
        steering = []
        for group in batch.steered:
            sequences = len(group.overlap)
            lengths = [(group.rows.stop - group.rows.start) // sequences] * sequences
            ragged = Ragged(lengths, tokens.device)
            where = tokens[group.rows], group.rows, group.outputs
            steering.append(Steering(group.gate, group.memory, group.overlap, ragged, *where))
        places = positions, slots, batch.tables, batch.chunks
        attention = partial(self._cache.attention, self._decoder, *places)
        logits = self._decoder.forward(tokens, attention, batch.outputs, steering)
        gates = logits.new_zeros(len(logits))
        for one in steering:
            gates[one.outputs] = one.openings
        return logits, gates
