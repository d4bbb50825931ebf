"""The context model: any transformers text model, read for its hidden states."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer

from service.errors import InvalidInput, TooLong
from service.model import pretrained
from service.model.content import ARCHITECTURES
from service.model.placement import Placement
from service.model.projection import Int8Projection
from service.model.tokenizer import Tokenizer


class ContextModel:
    def __init__(self, name: str, placement: Placement):
        self.name, self.placement = name, placement
        config = pretrained.load(AutoConfig, name)
        source = pretrained.load(AutoTokenizer, name)
        self.tokenizer = Tokenizer(name, source)
        self._model = _load_encoder(name, config, placement)
        self.width: int = config.get_text_config().hidden_size
        self.layers: int = config.get_text_config().num_hidden_layers

        # A causal model's first state is an attention sink that says little about its token.
        start = source.bos_token_id if source.bos_token_id is not None else source.eos_token_id
        self._frame = len(self.tokenizer.encode("", framed=True))
        self.sink: list[int] = [] if self._frame or start is None else [start]
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (positions, source.model_max_length)))
        self.window: int = limit - self._frame - len(self.sink)

    @property
    def nbytes(self) -> int:
        tensors = [*self._model.parameters(), *self._model.buffers()]
        return sum(tensor.nbytes for tensor in tensors)

    def count_tokens(self, text: str) -> int:
        """The context's length; one longer than this model's window is refused."""
        self.tokenizer.refuse_oversized(text, self.window, "context")
        count = len(self.tokenizer.encode(text))
        if count > self.window:
            raise TooLong(
                f"The context has {count} tokens; the context model reads at most {self.window}."
            )
        if not count:
            raise InvalidInput("The context has no characters that the context model can read.")
        return count

    @torch.no_grad()
    def read(self, sequences: Sequence[list[int]]) -> list[Tensor]:
        """Each sequence's states at the middle and the last layer: [tokens, 2, width]."""
        states: dict[int, Tensor] = {}
        by_length = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        for _, alike in groupby(by_length, lambda index: int(math.log(len(sequences[index]), 1.5))):
            indices = list(alike)  # Batching like lengths keeps padding low.
            states.update(zip(indices, self._read([sequences[i] for i in indices]), strict=True))
        return [states[index] for index in range(len(sequences))]

    def _read(self, sequences: Sequence[list[int]]) -> list[Tensor]:
        ids = pad_sequence([torch.tensor(s) for s in sequences], batch_first=True, padding_value=-1)
        ids = ids.to(self.placement.device)
        output = self._model(
            input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), output_hidden_states=True
        )
        middle = output.hidden_states[len(output.hidden_states) // 2]
        states = torch.stack([middle, output.last_hidden_state], dim=2)
        return [row[: len(s)] for row, s in zip(states, sequences, strict=True)]


class _Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, placement: Placement):
        super().__init__()
        bias = None if linear.bias is None else placement.put(linear.bias)
        self._projection = Int8Projection(placement.put(linear.weight), bias)
        self.register_buffer("packed", self._projection.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self._projection(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def _load_encoder(name: str, config: Any, placement: Placement) -> Any:
    model = pretrained.load_weights(AutoModel, name, **pretrained.placed(placement))
    if config.is_encoder_decoder:
        model = model.get_encoder()
    if model.main_input_name != "input_ids":
        raise InvalidInput(f"{name} cannot be the context model: it does not read text.")
    model.config.use_cache = False
    # Reading a context is bound by compute, so fewer bits than 8 would gain nothing.
    # Other architectures may reach into a linear layer's weight, so they stay unquantised.
    if placement.quantization in ("int5", "int8") and config.model_type in ARCHITECTURES:
        for path in [p for p, module in model.named_modules() if isinstance(module, nn.Linear)]:
            model.set_submodule(path, _Int8Linear(model.get_submodule(path), placement))
    for parameter in model.parameters():  # Let go of the memory-mapped checkpoint.
        if parameter.is_cpu and parameter.is_floating_point():
            parameter.data = parameter.data.clone()
    return model
