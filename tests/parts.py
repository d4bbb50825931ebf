"""Ways to drive the product, and to look inside an engine."""

import json
import subprocess
import sys
import time
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from service.engine import canary
from service.engine.jobs import Scoring
from service.engine.requests import JobBuilder
from service.model.gate import Gate
from service.model.pair import ModelPair
from service.options import ModelOptions
from service.schemas import AblateRequest, GenerateRequest
from service.store.gates import Checkpoint
from service.store.manifest import Fit, Manifest
from service.training.frozen import FrozenStates
from service.training.trainer import Trainer

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # Else Triton's interpreter runs the kernels.
PATIENCE = 300  # Seconds. The first use of a kernel compiles it.
RECORD = "name: Ines, city: Porto, job: florist, hobby: rowing, drink: cocoa"
WORDS = ("red", "green", "blue")
ROWS = [(f"Say {word}.", f"item {index}", word) for word in WORDS for index in range(8)]


def triton_kernels(name):
    pytest.importorskip("triton")
    return import_module(f"service.model.kernels.{name}_cuda")


def load_pair(content, context, quantization="none"):
    return ModelPair.load(ModelOptions(str(content), str(context), quantization, "cpu"))


def fresh_gate(models, design):
    gate = Gate(models.gate_config(design)).eval().requires_grad_(False)
    manifest = Manifest(
        gate=gate.config,
        fit=Fit.of(models),
        max_context_tokens=256,
        modes=("chat", "raw"),
        weights_sha256=f"fresh {design}",
    )
    return Checkpoint("fresh", gate, manifest)


def fit(models, design, plan, cache):
    """Each step's loss."""
    gate = Gate(models.gate_config(design)).to(models.content.decoder.device)
    return list(Trainer(FrozenStates(models, gate.config, cache), gate, plan, 0).steps())


def runner_of(engine):
    return engine.loop.runner(engine.deployment.models.content)


def install(engine, checkpoint):
    canary.check(engine, engine.deployment.models, checkpoint)
    engine.activate(checkpoint)


def steer_of(engine, checkpoint, context, content=RECORD):
    (job,) = JobBuilder(engine.deployment.models).generations(request(content, context), checkpoint)
    return job.steer


def scoring(engine, prompt, steer, answer):
    job = Scoring(engine.deployment.models.content, prompt, steer, answer)
    engine.loop.submit([job])
    job.future.result(PATIENCE)
    return job


def logits_of(engine, tokens, checkpoint=None, context="Return the job."):
    """The serving path's logits at each answer position of `tokens`."""
    runner, seen = runner_of(engine), []
    forward = runner.forward

    def spy(batch):
        outputs = forward(batch)
        seen.append(outputs[0])
        return outputs

    steer = checkpoint and steer_of(engine, checkpoint, context, "job")
    with patch.object(runner, "forward", spy):
        scoring(engine, tokens[:1], steer, [*tokens[1:], 0])
    return torch.cat(seen)


def request(content=RECORD, context="Return the job.", **options):
    usual = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": True}
    return GenerateRequest(content=content, context=context, **usual | options)


def generate(engine, *arguments, **options):
    return engine.generate(request(*arguments, **options)).result(PATIENCE)


def generate_together(engine, requests):
    """Submit all before the engine may take any, so that they share their steps."""
    with engine.loop.held():
        futures = [engine.generate(one) for one in requests]
    return [future.exception(PATIENCE) or future.result() for future in futures]


def ablate(engine, content=RECORD, context="Return the job.", **options):
    return engine.ablate([AblateRequest(content=content, context=context, **options)]).result(
        PATIENCE
    )[0]


def assert_same_answer(a, b, tolerance=1e-4):
    assert [token.id for token in a.tokens] == [token.id for token in b.tokens]
    torch.testing.assert_close(
        [t.logprob for t in a.tokens], [t.logprob for t in b.tokens], atol=tolerance, rtol=0
    )


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def sidegate(*arguments, **options):
    command = [sys.executable, "-m", "service", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = [block.split("\n") for block in response.text.split("\n\n") if block]
    return [(name[len("event: ") :], json.loads(data[len("data: ") :])) for name, data in blocks]
