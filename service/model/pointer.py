"""The gate's last part, which copies a word of the context or the content."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from service.model.memory import Memory
from service.model.ragged import HIDDEN, Ragged, unit
from service.model.spelling import FORMS, Words

_WIDTH = 32
KEY_WIDTH, OVERLAP_WIDTH = 40, 2 * _WIDTH
_NEAR, _FAR = (3, 2), (6, 4)  # Words before and after one that its two windows cover.
SHORTLIST = 16


class Pointer(nn.Module):
    """Chooses a word, then a form of it, and raises the logit of that form's next token.

    A word is chosen by the content model's own logits and by the words around it that occur in
    both texts, as a field's name does beside its value, or for following the word just written.
    """

    kernel: Any = None
    """Once the gate is placed on a GPU, what serves in place of `forward`."""

    def __init__(self, content_width: int):
        super().__init__()
        self.embed = nn.Linear(content_width, _WIDTH)
        self.side = nn.Embedding(4, _WIDTH)
        self.near = nn.Linear((sum(_NEAR) + 1) * _WIDTH, 2 * _WIDTH)
        self.shared = nn.Linear(2 * _WIDTH, _WIDTH // 2)
        self.far = nn.Linear((sum(_FAR) + 1) * _WIDTH // 2, 2 * _WIDTH)
        self.key = nn.Linear(2 * _WIDTH, KEY_WIDTH - 1)
        self.dropout = nn.Dropout(0.1)
        self.blanks = nn.Dropout1d(0.15)  # Whole words, so that no one wording is relied on.
        self.query = nn.Linear(content_width, KEY_WIDTH)
        self.choices = nn.Linear(content_width, 2 * FORMS + 6)
        self.strength = nn.Linear(content_width, 1, bias=False)
        for weight in (self.choices.weight, self.choices.bias, self.strength.weight):
            nn.init.zeros_(weight)

    def encode(
        self, each: Sequence[Words], embed: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Padded keys, whose last entry tells a leading space; spellings; and for each pair of
        texts, a summary of the words that both hold."""
        device = self.key.weight.device
        ragged = Ragged([len(words.links) for words in each], device)
        spellings, links = (torch.cat(parts).to(device) for parts in zip(*each, strict=True))
        tokens, places = spellings[:, 1, 1].clamp(min=0).unique(return_inverse=True)
        x = self.dropout(self.blanks(self.embed(unit(embed(tokens)))[places]))
        x = x + self.side(2 * links[:, 1] + links[:, 2])
        near = self.near(ragged.windows(x, *_NEAR))
        shared = F.pad(ragged.pad(self.shared(F.gelu(near)) + 1), (0, 0, 1, 0))
        partners = ragged.pad(links[:, :1] + 1).expand(-1, -1, shared.shape[2])
        far = self.far(ragged.windows(ragged.pack(shared.gather(1, partners)), *_FAR))
        keys = self.key(F.gelu(self.dropout(near) + far))
        keys = torch.cat([keys, (links[:, 2:] - 0.5).to(keys.dtype)], dim=1)
        overlap = ragged.pad(F.relu(near) * (links[:, :1] >= 0)).amax(dim=1)
        return ragged.pad(keys), ragged.pad(spellings, -1), overlap

    def forward(
        self, x: Tensor, tokens: Tensor, logits: Tensor, memory: Memory, ragged: Ragged
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's candidate tokens, its attention over them, and what their logits gain.

        What the attention lacks of 1 has gone to copying nothing.
        """
        state, current = unit(x), tokens[:, None, None]
        first, later, trust, rest = self.choices(state).float().split([FORMS, FORMS, 3, 3], dim=1)
        trust, (nothing, going_on, spacing) = trust.sigmoid(), (rest + 2).split(1, dim=1)
        ends, starts = (ragged.spread(memory.spellings[..., i]) for i in (0, 1))
        next_up, starts = (ends == current).any(dim=2), starts[:, :, :2]
        best = logits.detach().amax(dim=1, keepdim=True)

        def liking(candidates: Tensor) -> Tensor:
            # A dense gradient would be as large as the logits.
            return (
                logits.gather(1, candidates.flatten(1).clamp(min=0).long(), sparse_grad=True) - best
            )

        fits = ragged.pack(ragged.pad(self.query(state)) @ memory.word_keys.mT).float()
        liked = (liking(starts).view(starts.shape) * trust[:, None, :2]).sum(dim=2)
        words = (fits * KEY_WIDTH**-0.5 + liked).masked_fill(starts[:, :, 1] < 0, HIDDEN)
        places = (words + next_up * going_on).topk(min(SHORTLIST, words.shape[1]), sorted=False)[1]

        chosen = ragged.owners[:, None], places
        spelt = memory.spellings[chosen][..., 1:]  # [rows, words, forms, tokens]
        spaced = memory.word_keys[chosen][..., -1:] * (
            torch.arange(FORMS, device=x.device) % 2 * 2 - 1
        )
        as_written = next_up.gather(1, places)[..., None] * (
            going_on[:, None] + spacing[:, None] * spaced
        )
        within = later[:, None, :, None].where(spelt[..., :-1] == current[..., None], HIDDEN)
        forms = torch.cat([(first[:, None] + as_written)[..., None], within + 4], dim=3)
        scores = (words.gather(1, places)[..., None, None] + forms).masked_fill(spelt < 0, HIDDEN)
        scores = scores.flatten(1).addcmul(liking(spelt), trust[:, 2:])
        attention = torch.cat([scores, nothing - 8], dim=1).softmax(dim=1)[:, :-1]
        candidates = spelt.flatten(1).clamp(min=0).long()
        return candidates, attention, attention * self.strength(state).float()
