"""Combines an ablation's scoring jobs into its result."""

from dataclasses import dataclass
from statistics import fmean

from service.engine.detokenizer import Detokenizer
from service.engine.jobs import Scoring
from service.schemas import AblatedToken, Ablation


@dataclass(frozen=True)
class Comparison:
    """One answer, scored with the context, without it, and with the decoy."""

    steered: Scoring
    bare: Scoring
    decoy: Scoring | None

    @property
    def jobs(self) -> list[Scoring]:
        return [job for job in (self.bare, self.steered, self.decoy) if job]

    def result(self) -> Ablation:
        answer = self.bare.answer
        steered, bare = (_losses(job) for job in (self.steered, self.bare))
        decoy = _losses(self.decoy) if self.decoy else None
        text = Detokenizer()
        return Ablation(
            loss_with_context=fmean(steered),
            loss_without_context=fmean(bare),
            loss_with_decoy_context=fmean(decoy) if decoy else None,
            contribution_pct=100 * (fmean(bare) - fmean(steered)) / max(fmean(bare), 1e-8),
            tokens=[
                AblatedToken(
                    text=text.push(self.bare.model.tokenizer.token_bytes(token)),
                    id=token,
                    loss_with_context=steered[index],
                    loss_without_context=bare[index],
                    loss_with_decoy_context=decoy[index] if decoy else None,
                )
                for index, token in enumerate(answer)
            ],
            checkpoints=self.steered.checkpoints,
        )


def _losses(job: Scoring) -> list[float]:
    return [0.0 - logprob for logprob in job.future.result()]
