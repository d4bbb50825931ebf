"""The GPU path. Without a GPU, all of it runs on the CPU except the capture of a graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from service.engine.graphs import Graphs
from service.model.content import load_content_model
from service.model.context import ContextModel
from service.model.pair import ModelPair
from service.model.placement import Placement
from service.options import EngineOptions, ModelOptions
from service.training.cache import StateCache
from service.training.examples import Example, tokenise
from tests.parts import (
    GPU,
    RECORD,
    ROWS,
    ablate,
    assert_same_answer,
    fit,
    generate_together,
    load_pair,
    runner_of,
    triton_kernels,
)
from tests.test_engine import MIXED, three_paths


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


def on_gpu(folders, quantization):
    return ModelPair.load(
        ModelOptions(str(folders / "content"), str(folders / "context"), quantization)
    )


def half_precision(folders, dtype, quantization):
    placement = Placement(torch.device("cpu"), dtype, quantization)
    content = load_content_model(str(folders / "content"), placement)
    reading = Placement(torch.device("cpu"), torch.float32, quantization)
    return ModelPair(content, ContextModel(str(folders / "context"), reading))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next tests run the real thing")
def test_the_gpus_format_and_kernels_serve_in_the_interpreter(start, folders):
    quantization = "int4"
    plain = start(pair=load_pair(folders / "content", folders / "context", quantization))
    half = start(pair=half_precision(folders, torch.float16, quantization))
    half.loop._cache.attend = triton_kernels("paged").attend
    runner_of(half).graphs = Graphs(lambda step: step)
    scored = three_paths(half, "deep", "Go.", max_new_tokens=3)
    assert (scored - scored[0]).abs().max() < 0.1
    for gate in ("deep", "single"):
        paths = [ablate(e, "the job", gate=gate, target="a") for e in (half, plain)]
        assert paths[0].loss_with_context == pytest.approx(paths[1].loss_with_context, abs=0.15)


@pytest.mark.parametrize(
    ("design", "quantization"), [("deep", "nf4"), ("deep", "int4"), ("single", "nf4")]
)
def test_a_gate_trains_on_half_precision_4_bit_models(design, quantization, folders):
    models = (
        on_gpu(folders, quantization)
        if GPU == "cuda"
        else half_precision(folders, torch.bfloat16, quantization)
    )
    examples = [
        Example(*row, teacher=teacher)
        for row in ROWS[::6]
        for teacher in (None, "bare", "prompted")
    ]
    losses = fit(models, design, [tokenise(models, examples)] * 6, StateCache(1 << 30))
    assert losses[-1] < losses[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("quantization", ["none", "nf4", "int4"])
def test_cuda_graphs_equal_eager_steps(quantization, start, folders):
    pair = on_gpu(folders, quantization)
    graphed, eager = (start(EngineOptions(kv_tokens=4096), pair) for _ in range(2))
    runner_of(eager).graphs = Graphs(lambda step: step)
    for done, expected in zip(
        *(generate_together(e, MIXED) for e in (graphed, eager)), strict=True
    ):
        assert_same_answer(done, expected, tolerance=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_scores_as_the_cpu_does(start, folders):
    gpu = start(EngineOptions(kv_tokens=4096), on_gpu(folders, "none"))
    first, second = (ablate(engine, RECORD * 4) for engine in (start(), gpu))
    assert first.loss_with_context == pytest.approx(second.loss_with_context, abs=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_generation_ablation_and_training_agree_on_the_gpu(quantization, start, folders):
    """int4 is not held to the CPU's losses: from bfloat16, some weights round the other way."""
    paths = three_paths(start(EngineOptions(kv_tokens=4096), on_gpu(folders, quantization)), "deep")
    assert (paths - paths[0]).abs().mean() < 0.05
