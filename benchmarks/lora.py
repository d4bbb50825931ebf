"""The gate's rival: a LoRA with the instruction in its prompt. It needs `peft`.

    python -m benchmarks.lora DIR SECONDS

DIR is from `benchmarks.narrow`. The LoRA gets the same rows as `sidegate train`, and as large a
share of injected copies. SECONDS is the processor time, over all threads, that the command took.
"""

import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks import exact
from benchmarks.narrow import MODEL
from service.engine.host import keep_freed_memory
from service.model.pair import ModelPair
from service.model.prompts import Prompts
from service.options import ModelOptions
from service.training.curriculum import INJECTED
from service.training.data import read_examples
from service.training.examples import Example
from service.training.recipe.injection import injected
from service.training.recipe.tasks import Tasks

_BATCH, _RANK, _LEARNING_RATE = 16, 16, 1e-3


def train_lora(models: ModelPair, examples: list[Example], seconds: float) -> Any:
    fastest = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=fastest)
    config = LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
    model = get_peft_model(base, config, autocast_adapter_dtype=False).train()
    trained: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    masters = [parameter.detach().float() for parameter in trained]
    optimizer, started = torch.optim.AdamW(masters, weight_decay=0, fused=True), time.process_time()
    for step, (prompts, answers) in enumerate(_batches(models, examples)):
        if (spent := (time.process_time() - started) / seconds) >= 1:
            print(f"The LoRA took {step} steps of {_BATCH} examples.")
            break
        rows = [torch.tensor(p + a[:-1]) for p, a in zip(prompts, answers, strict=True)]
        states = base.model(pad_sequence(rows, batch_first=True), use_cache=False)[0]
        wanted = [s[len(p) - 1 : len(r)] for s, p, r in zip(states, prompts, rows, strict=True)]
        labels = torch.tensor([token for answer in answers for token in answer])
        F.cross_entropy(base.lm_head(torch.cat(wanted)).float(), labels).backward()
        for master, parameter in zip(masters, trained, strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 20, 1, 2 * (1 - spent))
        optimizer.step()
        for master, parameter in zip(masters, trained, strict=True):
            parameter.data.copy_(master)
    return model.merge_and_unload().eval()


def _batches(models: ModelPair, examples: list[Example]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Rows of like length share a batch, which spares the LoRA most of its padding."""
    prompts, rng, lexicon = (
        models.content.prompts,
        random.Random(0),
        Tasks(models, "train", 0).lexicon,
    )
    while True:
        attacked = injected(lexicon, rng.sample(examples, int(INJECTED * len(examples))), examples)
        rows = [
            (prompts.prompt(e.content, system=e.context), prompts.answer(e.target))
            for e in examples + attacked
        ]
        rows.sort(key=lambda row: len(row[0]) + len(row[1]) + 8 * rng.random())
        for start in rng.sample(range(0, len(rows), _BATCH), -(-len(rows) // _BATCH)):
            yield (
                [row[0] for row in rows[start : start + _BATCH]],
                [row[1] for row in rows[start : start + _BATCH]],
            )


def lora_answers(models: ModelPair, model: Any, examples: list[Example]) -> Iterator[str]:
    prompts: Prompts = models.content.prompts
    for start in range(0, len(examples), 100):
        rows = [
            torch.tensor(prompts.prompt(e.content, system=e.context))
            for e in examples[start:][:100]
        ]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        options = {"max_new_tokens": exact.LONGEST_ANSWER, "do_sample": False}
        out = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)
        yield from map(models.content.tokenizer.decode, out[:, ids.shape[1] :].tolist())


def main(folder: Path, seconds: float) -> None:
    keep_freed_memory()
    models = ModelPair.load(ModelOptions(MODEL, MODEL))
    model = train_lora(models, read_examples(folder / "train.jsonl"), seconds)
    exact.report("LoRA", folder, partial(lora_answers, models, model))


if __name__ == "__main__":
    typer.run(main)
