"""Residual-stream vectors from running two models on the same text."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from alignment.checkpoint import Checkpoint
from alignment.errors import AlignmentError
from alignment.tensors import Array
from alignment.text import read_text
from alignment.vocabulary import Vocabulary

_PASSAGE_CHARACTERS, _PASSAGES, _DEPTHS = 1000, 32, 8


def paired_activations(
    reference: Checkpoint, source: Checkpoint, path: Path
) -> tuple[Array, Array]:
    """Both models' unit-length states wherever both tokenizers end a token at the same place."""
    text = read_text(path).strip()[: _PASSAGES * _PASSAGE_CHARACTERS]
    passages = [text[i : i + _PASSAGE_CHARACTERS] for i in range(0, len(text), _PASSAGE_CHARACTERS)]
    ours, theirs = _states(reference, source, passages), _states(source, reference, passages)
    shared = [place for place in ours if place in theirs]
    vectors, needed = sum(len(ours[place]) for place in shared), 2 * source.architecture.width
    if vectors < needed:
        raise AlignmentError(
            f"{path} is too short: it gives {vectors} vectors; the fit needs {needed}."
        )
    return np.concatenate([ours[p] for p in shared]), np.concatenate([theirs[p] for p in shared])


@torch.no_grad()
def _states(
    model: Checkpoint, other: Checkpoint, passages: list[str]
) -> dict[tuple[int, int], Array]:
    folder = Vocabulary(model, other).owner.folder
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    network = AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=dtype, device_map=device
    ).model
    states = {}
    for number, passage in enumerate(passages):
        encoded = tokenizer(passage, return_offsets_mapping=True, split_special_tokens=True)
        ids = torch.tensor([encoded.input_ids], device=device)
        # The last state has been through the final norm's gain, so it is in another basis.
        layers = network(ids, output_hidden_states=True).hidden_states[:-1]
        chosen = torch.stack(layers[:: max(len(layers) // _DEPTHS, 1)], dim=2)[0].float()
        unit = torch.nn.functional.normalize(chosen, dim=2).cpu().numpy()
        for (_, end), vectors in list(zip(encoded.offset_mapping, unit, strict=True))[1:]:
            states[number, end] = vectors  # The first position is an attention sink.
    return states
