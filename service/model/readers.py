"""Two ways to read token sequences for their states at the first, middle and last layer."""

import math
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from service.errors import InvalidInput
from service.model import llama, pretrained
from service.model.attention import Layout
from service.model.kernels import for_device
from service.model.placement import Placement


class DecoderReader:
    """For the Llama family: packed rows, and the content model's own kernels."""

    def __init__(self, name: str, placement: Placement, sample: Sequence[int]):
        body = pretrained.load_weights(AutoModel, name, **llama.LOADING)
        self._decoder = llama.rearrange(body, body.embed_tokens.weight[:0], placement, sample)
        self.nbytes, self.window = self._decoder.nbytes, self._decoder.window

    def __call__(self, sequences: Sequence[list[int]]) -> Sequence[Tensor]:
        """Each sequence's [tokens, 3, width]."""
        decoder, lengths = self._decoder, list(map(len, sequences))
        layout = Layout(1, decoder.window)
        for length in lengths:
            layout.add(range(len(layout.rows), len(layout.rows) + length), range(length))
        _, tokens, places = layout.upload(list(chain(*sequences)), decoder.device)
        attend = for_device("paged", decoder.device).attend

        first, middle = decoder.embed(tokens), (len(decoder.layers) + 1) // 2
        cache = first.new_empty(2, decoder.kv_heads, len(first), decoder.head_dim)

        def attention(_: int, qkv: Tensor) -> Tensor:
            return attend(qkv, decoder.rope, places, cache, None).flatten(1)

        x = decoder.run(first, attention, stop=middle)
        last = decoder.norm(decoder.run(x, attention, start=middle))
        return torch.stack([first, x, last], dim=1).split(lengths)


class TransformersReader:
    """For any other text model. It is quantised only to NF4, which transformers does itself."""

    window = None

    def __init__(self, name: str, config: Any, placement: Placement):
        model = pretrained.load_weights(AutoModel, name, **pretrained.placed(placement))
        model = model.get_encoder() if config.is_encoder_decoder else model
        if model.main_input_name != "input_ids":
            raise InvalidInput(f"{name} cannot be the context model: it does not read text.")
        model.config.use_cache = False
        for parameter in model.parameters():  # Let go of the memory-mapped checkpoint.
            if parameter.is_cpu and parameter.is_floating_point():
                parameter.data = parameter.data.clone()
        self._model, self._device = model, placement.device
        self.nbytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    def __call__(self, sequences: Sequence[list[int]]) -> Sequence[Tensor]:
        states: dict[int, Tensor] = {}
        by_length = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        for _, alike in groupby(by_length, lambda index: int(math.log(len(sequences[index]), 1.5))):
            indices = list(alike)  # Batching like lengths keeps padding low.
            states.update(zip(indices, self._read([sequences[i] for i in indices]), strict=True))
        return [states[index] for index in range(len(sequences))]

    def _read(self, sequences: Sequence[list[int]]) -> list[Tensor]:
        ids = pad_sequence([torch.tensor(s) for s in sequences], batch_first=True, padding_value=-1)
        ids = ids.to(self._device)
        output = self._model(
            input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_hidden_states=True
        )
        layers = output.hidden_states
        states = torch.stack([layers[0], layers[len(layers) // 2], output.last_hidden_state], dim=2)
        return [row[: len(s)] for row, s in zip(states, sequences, strict=True)]
