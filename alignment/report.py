"""What a fit found."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Verdict = Literal["same frame", "permuted", "rotated", "unrelated"]


@dataclass(frozen=True)
class Input:
    name: str
    digest: str


@dataclass(frozen=True)
class Factor:
    """Distances are the mean over tensors of |reference - source| / |reference|."""

    name: str
    distance_before: float
    distance_after: float


@dataclass(frozen=True)
class LayerReport:
    mlp_identity_fraction: float
    mlp_flipped_fraction: float
    mlp_solver: str
    head_identity_fraction: float
    head_solver: str
    similarity: float
    """The mean cosine between matched MLP neurons."""
    margin: float
    """Its lead over each neuron's best rival."""


@dataclass(frozen=True)
class FitReport:
    verdict: Verdict
    reference: Input
    source: Input
    is_identity: bool
    residual_from: Literal["weights", "activations"]
    factors: tuple[Factor, ...]
    explained_share: float
    """The share of the distance that coordinates explain."""
    layers: tuple[LayerReport, ...]
    rejected: tuple[str, ...]
    """Factors that would have raised the distance, and were left as the identity."""
    reason: str | None = None
    """Why the models are unrelated."""

    def swapped(self) -> "FitReport":
        return replace(self, reference=self.source, source=self.reference)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FitReport":
        parts: dict[str, Any] = {
            "reference": Input(**fields["reference"]),
            "source": Input(**fields["source"]),
            "factors": tuple(Factor(**factor) for factor in fields["factors"]),
            "layers": tuple(LayerReport(**layer) for layer in fields["layers"]),
            "rejected": tuple(fields["rejected"]),
        }
        return cls(**fields | parts)
