"""The decode path that CUDA graphs replay. Without a GPU, all but the capture runs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from service.engine.graphs import Graphs
from service.model.pair import ModelPair
from service.options import EngineOptions, ModelOptions
from tests.parts import assert_same_answer, generate_together, runner_of
from tests.test_engine import MIXED


class NoHostTraffic(TorchDispatchMode):
    """Fails on what a capture forbids: reading a value, or sizing a tensor by values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select")
        return function(*args, **(kwargs or {}))


def test_padded_steps_on_captured_buffers_equal_plain_ones(start):
    plain, graphed, captures, replays = start(), start(), [], []

    def capture(step):
        def replay():
            replays.append(step)
            with NoHostTraffic():
                return step()

        captures.append(step)
        return replay

    runner_of(graphed).graphs = Graphs(capture)
    for requests in (MIXED, MIXED[::-1], MIXED[:3]):
        results = (generate_together(engine, requests) for engine in (graphed, plain))
        for done, expected in zip(*results, strict=True):
            assert_same_answer(done, expected)
    assert 0 < 5 * len(captures) < len(replays)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_cuda_graphs_equal_eager_steps(quantization, start, folders):
    pair = ModelPair.load(
        ModelOptions(str(folders / "content"), str(folders / "context"), quantization)
    )
    graphed, eager = (start(EngineOptions(kv_tokens=4096), pair) for _ in range(2))
    runner_of(eager).graphs = Graphs(lambda step: step)
    for done, expected in zip(
        *(generate_together(e, MIXED) for e in (graphed, eager)), strict=True
    ):
        assert_same_answer(done, expected, tolerance=0.05)
