"""Runs weights from a `Reader` in transformers, and measures their loss."""

import json
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from alignment.errors import AlignmentError
from alignment.output import Layout
from alignment.sources import Sources
from alignment.tensors import Reader
from alignment.text import read_text

_PASSAGE_TOKENS, _MAX_TOKENS = 512, 8192
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    scored_from: int


def read_conversations(path: Path | None) -> list[Messages]:
    """JSON Lines of `messages` that end with an assistant turn; or the built-in ones."""
    if path is None:
        roles = "user", "assistant"
        turns = [zip(roles, pair, strict=True) for pair in _built_in()["chat"]]
        return [[_SYSTEM, *({"role": r, "content": c} for r, c in pair)] for pair in turns]
    conversations = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                messages = [
                    {k: m[k] + "" for k in ("role", "content")}
                    for m in json.loads(line)["messages"]
                ]
                if len(messages) < 2 or messages[-1]["role"] != "assistant":
                    raise ValueError
                conversations.append(messages)
        except (ValueError, KeyError, TypeError) as error:
            raise AlignmentError(
                f'{path}, line {number}: expected {{"messages": [...]}} with a role and content '
                "in each, ending with the assistant's."
            ) from error
    return conversations


def read_domain(path: Path | None) -> str:
    return (read_text(path) if path else _built_in()["domain"]).strip()


def _built_in() -> dict[str, Any]:
    return tomllib.loads(files("alignment").joinpath("samples.toml").read_text(encoding="utf-8"))


class Bench:
    """One float32 network of the merged model's shape, whose weights are replaced in place."""

    def __init__(self, sources: Sources, layout: Layout, device: str):
        with tempfile.TemporaryDirectory() as folder:
            # Untied, so that it can hold tied and untied models alike.
            sources.chat.write(
                Path(folder), sources.config(layout) | {"tie_word_embeddings": False}
            )
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device(device):
            self._network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self._network.eval().requires_grad_(False)
        self._device, self._window = device, config.max_position_embeddings
        stops = config.eos_token_id
        self._stops = set(stops if isinstance(stops, list) else [stops])

    def load(self, read: Reader) -> None:
        for name, parameter in self._network.named_parameters():
            values = torch.from_numpy(read(name, None))[: len(parameter)]
            parameter[: len(values)] = values
            parameter[len(values) :] = 0

    def chat_samples(self, conversations: Sequence[Messages]) -> list[Sample]:
        """Each last reply is scored up to the token that ends its turn."""
        samples: list[Sample] = []
        for number, messages in enumerate(conversations, 1):
            try:
                prompt, whole = self._template(messages[:-1], True), self._template(messages, False)
            except TemplateError as error:
                raise AlignmentError(
                    f"The template refused conversation {number}: {error}"
                ) from error
            start = next(
                (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b),
                len(prompt),
            )
            end = next(
                (i + 1 for i in range(start, len(whole)) if whole[i] in self._stops), len(whole)
            )
            if end > self._window:
                raise AlignmentError(
                    f"Conversation {number} exceeds the window of {self._window} tokens."
                )
            samples.append(Sample(whole[:end], max(start, 1)))
            if sum(len(sample.tokens) for sample in samples) >= _MAX_TOKENS:
                break
        return samples

    def text_samples(self, text: str) -> list[Sample]:
        tokens = self._tokenizer(text[: 16 * _MAX_TOKENS], split_special_tokens=True).input_ids
        step = min(_PASSAGE_TOKENS, self._window)
        passages = [tokens[i : i + step] for i in range(0, min(len(tokens), _MAX_TOKENS), step)]
        if len(tokens) < 2:
            raise AlignmentError("The domain text needs at least two tokens.")
        return [Sample(passage, 1) for passage in passages if len(passage) > 1]

    def logits(self, tokens: list[int], keep: int = 0) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._device)
        return self._network(ids, use_cache=False, logits_to_keep=keep).logits[0]

    def loss(self, samples: Sequence[Sample]) -> float:
        """In nats per scored token."""
        total = count = 0.0
        for sample in samples:
            labels = torch.tensor(sample.tokens[sample.scored_from :], device=self._device)
            logits = self.logits(sample.tokens[:-1], len(labels))
            total += F.cross_entropy(logits, labels, reduction="sum").item()
            count += len(labels)
        return total / count

    def _template(self, messages: Messages, prompt: bool) -> list[int]:
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)[
                "input_ids"
            ]
        except TemplateError:
            if messages[0] is not _SYSTEM:
                raise
            return self._template(messages[1:], prompt)  # Some templates have no system role.
