"""The GPU path. Without a GPU, all of it runs on the CPU except the capture of a graph."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from service.engine.graphs import Graphs
from service.model.content import load_content_model
from service.model.context import ContextModel
from service.model.gate import Gate
from service.model.pair import ModelPair
from service.model.placement import Placement
from service.options import EngineOptions, ModelOptions
from service.training.examples import Example, tokenise
from service.training.frozen import FrozenStates
from service.training.trainer import fit
from tests.parts import ROWS, assert_same_answer, generate_together, load_pair, request, runner_of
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


def half_precision(folders, dtype, quantization):
    placement = Placement(torch.device("cpu"), dtype, quantization)
    content = load_content_model(str(folders / "content"), placement)
    return ModelPair(content, ContextModel(str(folders / "context"), placement))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next tests run the real thing")
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_gpus_formats_and_kernels_serve_in_the_interpreter(quantization, start, folders):
    pytest.importorskip("triton")
    plain = start(pair=load_pair(folders / "content", folders / "context", quantization))
    half = start(pair=half_precision(folders, torch.float16, quantization))
    half.loop._cache._kernels = import_module("service.model.kernels.paged_cuda")
    runner_of(half).graphs = Graphs(lambda step: step)
    requests = [
        request("the job", gate=gate, template=False, max_new_tokens=3)
        for gate in ("deep", "single")
    ]
    for done, expected in zip(
        *(generate_together(e, requests) for e in (half, plain)), strict=True
    ):
        assert_same_answer(done, expected, tolerance=0.1)


@pytest.mark.parametrize("design", ["deep", "single"])
def test_a_gate_trains_on_half_precision_nf4_models(design, folders):
    models = half_precision(folders, torch.bfloat16, "nf4")
    config = models.gate_config(design)
    examples = [Example(*row, replay=replay) for row in ROWS[:4] for replay in (False, True)]
    losses = list(
        fit(FrozenStates(models, config, 1 << 30), Gate(config), tokenise(models, examples), 6, 0)
    )
    assert losses[-1] < losses[0]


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
