"""What a gate reads of a context: frozen states that depend on the text and models alone."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from service.model.content import ContentModel
from service.model.context import ContextModel
from service.options import Design


def read_features(
    content: ContentModel, context: ContextModel, design: Design, texts: Sequence[str]
) -> list[Tensor]:
    """Each context's [context-model tokens, features]."""
    device, deep = content.decoder.device, design == "deep"
    sink = context.sink if deep else []
    encoded = [sink + context.tokenizer.encode(text, framed=True) for text in texts]
    features = []
    for states in context.read(encoded):
        states = states[len(sink) :].to(device, content.decoder.dtype)
        if deep:
            features.append(F.layer_norm(states, states.shape[-1:]).flatten(1))
        else:
            features.append(states[:, -1].clone())
    return features
