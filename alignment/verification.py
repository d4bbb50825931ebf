"""Checks that g preserves a model, and that the merge brought chat back."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from alignment.architecture import EMBEDDING
from alignment.checkpoint import Checkpoint, Model
from alignment.compute import Progress, silent
from alignment.errors import AlignmentError
from alignment.map import Map
from alignment.merging import MANIFEST, MAP_FILE
from alignment.report import FitReport
from alignment.scoring import Bench, read_conversations, read_domain
from alignment.sources import Sources
from alignment.tensors import Reader

SCALES = (0.25, 0.5, 0.75, 1.0, 1.25)
LOGIT_TOLERANCE = 1e-3
_WRITTEN_TOLERANCE = 0.05


@dataclass(frozen=True)
class Row:
    model: str
    """fork, unaligned, aligned, or written: the merged folder's own weights."""
    scale: float
    chat_loss: float
    domain_loss: float


@dataclass(frozen=True)
class Verification:
    failures: tuple[str, ...]
    """Empty if the merge passed."""
    logit_error: float
    """The largest change that g makes to a logit of the base, as a share of the largest logit."""
    best_scale: float
    """The aligned merge's scale with the lowest chat loss."""
    rows: tuple[Row, ...]
    chat_tokens: int
    domain_tokens: int
    instruct: str
    fit: FitReport | None


def verify_folder(merged: str | Path, **options: Any) -> Verification:
    """`verify` for the output of `merge`, whose manifest names the inputs."""
    try:
        manifest = json.loads((Path(merged) / MANIFEST).read_bytes())
        inputs = [manifest[role]["name"] for role in ("base", "instruct", "fork")]
        written = Checkpoint(Path(merged)), float(manifest["scale"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AlignmentError(f"{merged} is not the output of a merge: {error}") from error
    return verify(*inputs, g=Path(merged) / MAP_FILE, written=written, **options)


def verify(
    base: Model,
    instruct: Model,
    fork: Model,
    *,
    g: Map | str | Path | None = None,
    scales: Sequence[float] = SCALES,
    chat: Path | None = None,
    domain: Path | None = None,
    device: str | None = None,
    written: tuple[Checkpoint, float] | None = None,
    progress: Progress = silent,
) -> Verification:
    """Compare the fork, the unaligned merge and the aligned merge at each scale."""
    if not scales or not all(map(math.isfinite, scales)):
        raise AlignmentError("The scales must be finite numbers.")
    conversations, text = read_conversations(chat), read_domain(domain)
    sources = Sources(base, instruct, fork, device)
    if not sources.chat.template:
        raise AlignmentError(f"{sources.instruct.name} has no chat template to score chat with.")
    g = sources.map(g, progress)
    bench = Bench(sources, sources.layout(g, None), device or _default_device(sources))
    chats, passages = bench.chat_samples(conversations), bench.text_samples(text)

    probe = [token % sources.base.rows for token in passages[0].tokens[:128]]
    bench.load(sources.base.read)
    before = bench.logits(probe)
    bench.load(g.apply(g.folded(sources.base.read)))
    logit_error = ((bench.logits(probe) - before).abs().max() / before.abs().max()).item()

    plain = Map.identity(g.architecture)
    scales = sorted({*scales, *([written[1]] if written else [])})
    plans: list[tuple[list[str], float, Reader]] = [(["fork"], 0.0, sources.merged(g, 0))]
    for scale in scales:
        if g.is_identity:
            plans.append((["unaligned", "aligned"], scale, sources.merged(g, scale)))
        else:
            plans.append((["unaligned"], scale, sources.merged(plain, scale)))
            plans.append((["aligned"], scale, sources.merged(g, scale)))
    if written:
        plans.append((["written"], written[1], written[0].read))
    rows = []
    for names, scale, read in progress(plans, "Scoring", len(plans)):
        bench.load(read)
        losses = bench.loss(chats), bench.loss(passages)
        rows += [Row(name, scale, *losses) for name in names]

    aligned = {row.scale: row for row in rows if row.model == "aligned"}
    best = min(aligned.values(), key=lambda row: row.chat_loss)
    judged, failures = rows[-1] if written else best, []
    if not logit_error <= LOGIT_TOLERANCE:
        failures.append(f"g changes the base's logits by {logit_error:.1e} of their range.")
    if not judged.chat_loss < rows[0].chat_loss:
        losses_text = f"{judged.chat_loss:.3f} against {rows[0].chat_loss:.3f}"
        failures.append(f"The merge's chat loss is no lower than the fork's: {losses_text}.")
    if not abs(judged.chat_loss - aligned[judged.scale].chat_loss) <= _WRITTEN_TOLERANCE:
        failures.append(
            "The folder's weights do not score like the merge that its manifest describes."
        )
    return Verification(
        failures=tuple(failures),
        logit_error=logit_error,
        best_scale=best.scale,
        rows=tuple(rows),
        chat_tokens=sum(len(s.tokens) - s.scored_from for s in chats),
        domain_tokens=sum(len(s.tokens) - s.scored_from for s in passages),
        instruct=sources.instruct.name,
        fit=g.report,
    )


def _default_device(sources: Sources) -> str:
    tensors = sources.fork.tensors
    size = 4 * sum(math.prod(t.shape) for t in (*tensors.values(), tensors[EMBEDDING]))
    return (
        "cuda" if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > 1.2 * size else "cpu"
    )
