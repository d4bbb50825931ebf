"""What a gate reads of a context: frozen states that depend on the text and models alone."""

import re
from bisect import bisect_left
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from service.model.content import ContentModel
from service.model.context import ContextModel
from service.model.memory import Features
from service.model.tokenizer import Tokenizer
from service.options import Design

_WORD = re.compile(r"( ?)(\w[\w.@/:'-]*\w|\w)")


def read_features(
    content: ContentModel, context: ContextModel, design: Design, texts: Sequence[str]
) -> list[Features]:
    device = content.decoder.device
    sink = context.sink if design == "deep" else []
    encoded = [context.tokenizer.encode_spans(text, framed=True) for text in texts]
    all_states = context.read([sink + ids for ids, _ in encoded])

    features = []
    for text, (tokens, spans), states in zip(texts, encoded, all_states, strict=True):
        states = states[len(sink) :].to(device, content.decoder.dtype)
        copies = []
        if design == "deep":
            tokens, own_spans = content.tokenizer.encode_spans(text)
            if not tokens:  # The content model's tokenizer has nothing for these characters.
                tokens, own_spans = [content.prompts.end_token], [(0, len(text))]
            ends = [end for _, end in own_spans]
            states = F.layer_norm(states[_align(ends, spans)], states.shape[-1:]).flatten(1)
            copies = _copies(content.tokenizer, text, tokens, ends)
        else:
            states = states[:, 1].clone()
        table = torch.tensor(copies, dtype=torch.long, device=device).view(-1, 3)
        features.append(Features(states, torch.tensor(tokens, device=device), table))
    return features


def _align(ends: list[int], spans: list[tuple[int, int]]) -> list[int]:
    """For each character offset, the first of `spans` that has read up to it."""
    rows = [row for row, (_, end) in enumerate(spans) if end]  # BOS and the like span nothing.
    stops = [spans[row][1] for row in rows]
    return [rows[min(bisect_left(stops, end), len(rows) - 1)] for end in ends]


def _copies(
    tokenizer: Tokenizer, text: str, tokens: list[int], ends: list[int]
) -> list[tuple[int, int, int]]:
    """The text's own tokens, then those of each word with its leading space toggled."""
    copies = list(zip(tokens, [-1, *tokens], range(len(tokens)), strict=False))
    for match in _WORD.finditer(text):
        space = "" if match[1] else " "
        ids, spans = tokenizer.encode_spans(space + match[2])
        for token, previous, (start, _) in zip(ids, [-1, *ids], spans, strict=False):
            first_character = match.start(2) + max(start - len(space), 0)
            copies.append(
                (token, previous, min(bisect_left(ends, first_character + 1), len(ends) - 1))
            )
    return copies
