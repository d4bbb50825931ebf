"""The peer: two 4-bit transformers models joined by one cross-attention, one request at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from service.model import pretrained
from service.model.gate import CrossAttention, GateConfig
from service.model.placement import Placement
from service.model.ragged import Ragged


class Baseline:
    """It keeps transformers' KV cache, and the context's keys and values within a request."""

    def __init__(self, content_model: str, context_model: str):
        self._device = Placement.choose().device
        options = pretrained.placed(Placement(self._device, torch.bfloat16, "nf4"))
        self._content = pretrained.load_weights(AutoModelForCausalLM, content_model, **options)
        self._context = pretrained.load_weights(AutoModel, context_model, **options)
        self._tokenizers = [
            pretrained.load(AutoTokenizer, m) for m in (content_model, context_model)
        ]
        config, width = self._content.config, self._context.config.hidden_size
        heads = config.num_attention_heads, config.num_key_value_heads
        shape = GateConfig.of("single", config.hidden_size, config.num_hidden_layers, *heads, width)
        self._gate = CrossAttention(shape, width, 0).to(self._device, torch.bfloat16)

    @torch.inference_mode()
    def ablate(self, context: str, content: str, target: str) -> tuple[float, float]:
        """The target's loss with the context and without, from two whole passes."""
        ids, memory = self._read(context, content + target)
        labels = ids[0, -len(self._tokenizers[0].encode(target)) :]
        losses = []
        for gated in (True, False):
            states = self._content.model(ids, use_cache=False).last_hidden_state[0]
            logits = self._content.lm_head(self._steer(states, memory) if gated else states)
            losses.append(F.cross_entropy(logits[-len(labels) - 1 : -1], labels).item())
        return losses[0], losses[1]

    def _read(self, context: str, content: str) -> tuple[Tensor, Tensor]:
        """The content's tokens, and the context's keys and values."""
        ids, context_ids = (
            tokenizer(text, return_tensors="pt").input_ids.to(self._device)
            for tokenizer, text in zip(self._tokenizers, (content, context), strict=True)
        )
        return ids, self._gate.project_memory(self._context(context_ids).last_hidden_state[0])[None]

    def _steer(self, states: Tensor, memory: Tensor) -> Tensor:
        bias = memory.new_zeros(1, memory.shape[1])
        return self._gate(states, memory, bias, Ragged([len(states)], self._device))[0]

    @torch.inference_mode()
    def generate(self, context: str, content: str, new_tokens: int, temperature: float) -> str:
        ids, memory = self._read(context, content)
        past: Any = None
        generated = []
        for _ in range(new_tokens):
            output = self._content.model(ids, past_key_values=past, use_cache=True)
            past, state = output.past_key_values, output.last_hidden_state[:, -1]
            logits = self._content.lm_head(self._steer(state, memory))
            ids = torch.multinomial((logits / temperature).softmax(dim=1), 1)
            generated.append(ids.item())
        return str(self._tokenizers[0].decode(generated))
