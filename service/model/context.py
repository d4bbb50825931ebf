"""The context model: any transformers text model, read for its hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from service.errors import InvalidInput, TooLong
from service.model import llama, pretrained
from service.model.calibration import SAMPLE
from service.model.placement import Placement
from service.model.readers import DecoderReader, TransformersReader
from service.model.tokenizer import Tokenizer


class ContextModel:
    def __init__(self, name: str, placement: Placement):
        self.name, self.placement = name, placement
        config = pretrained.load(AutoConfig, name)
        source = pretrained.load(AutoTokenizer, name)
        self.tokenizer = Tokenizer(name, source)
        other, sample = llama.obstacle(config), self.tokenizer.encode(SAMPLE, framed=True)
        self._reader = (
            TransformersReader(name, config, placement)
            if other
            else DecoderReader(name, placement, sample)
        )
        self.nbytes: int = self._reader.nbytes
        self.width: int = config.get_text_config().hidden_size
        self.layers: int = config.get_text_config().num_hidden_layers

        # A causal model's first state is an attention sink that says little about its token.
        start = source.bos_token_id if source.bos_token_id is not None else source.eos_token_id
        self._frame = len(self.tokenizer.encode("", framed=True))
        self.sink: list[int] = [] if self._frame or start is None else [start]
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (positions, source.model_max_length, self._reader.window)))
        self.window: int = limit - self._frame - len(self.sink)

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
    def read(self, sequences: Sequence[list[int]]) -> Sequence[Tensor]:
        """Each sequence's states at the first, middle and last layer: [tokens, 3, width]."""
        return self._reader(sequences)
