"""Writes fork + scale * g(instruct - base), a few rows at a time."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from alignment.checkpoint import Checkpoint, Model
from alignment.compute import Progress, in_parallel, is_large, silent
from alignment.errors import AlignmentError
from alignment.map import Map
from alignment.output import Layout, ShardWriter, require_new, staged, write_json
from alignment.report import FitReport, Input
from alignment.sources import Sources
from alignment.tensors import TORCH_NAMES, Reader, chunks, decode, encode, is_finite, squared_norm

FORMAT_VERSION = 1
MANIFEST, MAP_FILE = "sidegate.json", "g.map"
Frame = Literal["fork", "base"]
DType = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class MergeManifest:
    format_version: int
    base: Input
    instruct: Input
    fork: Input
    scale: float
    frame: Frame
    dtype: str
    verdict: str
    rounding_error: float
    """What rounding the output added, as a share of the scaled chat vector's norm."""
    notes: tuple[str, ...]
    fit: FitReport | None


def merge(
    base: Model,
    instruct: Model,
    fork: Model,
    out: str | Path,
    *,
    g: Map | str | Path | None = None,
    scale: float = 1.0,
    frame: Frame = "fork",
    dtype: DType | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> MergeManifest:
    """Write the merged model to the new folder `out`, in the fork's dtype unless told otherwise.

    `g` is fitted unless given. `frame="base"` writes the same model in the base's coordinates.
    """
    stored_as = {name: code for code, name in TORCH_NAMES.items()}
    if not math.isfinite(scale):
        raise AlignmentError(f"The scale must be a finite number, not {scale}.")
    if frame not in ("fork", "base") or dtype not in (None, *stored_as):
        raise AlignmentError(f"The frame must be fork or base, and dtype one of {list(stored_as)}.")
    require_new(Path(out))
    sources = Sources(base, instruct, fork, device)
    g = sources.map(g, progress)
    layout = sources.layout(g, dtype and stored_as[dtype])
    sizes: list[float] = []
    merged = sources.merged(g, scale, lambda vector: sizes.append(squared_norm(vector[::8])))
    if frame == "base":
        merged = g.unfolded(g.inverse().apply(merged, sources.products.matmul), sources.base.read)

    with staged(Path(out)) as folder:
        folder.mkdir()
        lost = _write_weights(folder, layout, merged, g, sources.instruct, progress)
        error = math.sqrt(lost / sum(sizes)) if sum(sizes) else 0.0
        config = sources.config(layout)
        sources.chat.write(folder, config)
        (folder / MAP_FILE).write_bytes(g.to_bytes())
        manifest = MergeManifest(
            format_version=FORMAT_VERSION,
            base=sources.base.identify(),
            instruct=sources.instruct.identify(),
            fork=sources.fork.identify(),
            scale=scale,
            frame=frame,
            dtype=config.get("dtype") or config["torch_dtype"],
            verdict=g.report.verdict if g.report else "",
            rounding_error=error,
            notes=_notes(sources, g, frame, error),
            fit=g.report,
        )
        write_json(folder / MANIFEST, asdict(manifest))
    return manifest


def _write_weights(
    folder: Path,
    layout: Layout,
    merged: Reader,
    g: Map,
    instruct: Checkpoint,
    progress: Progress,
) -> float:
    """Returns the squared rounding error, measured on every eighth row."""
    writer, roles = ShardWriter(folder, layout), instruct.roles

    def write(name: str) -> float:
        (shape, dtype), lost = layout[name], 0.0
        # A rotation mixes all rows of a tensor that writes to the residual stream.
        whole = g.rotates and roles[name].axes[0] == "residual"
        for part in [slice(0, shape[0])] if whole else chunks(shape, 16 if g.rotates else 1):
            values = merged(name, np.arange(part.start, part.stop))
            stored = encode(values, dtype)
            if not is_finite(decode(stored) if dtype == "F16" else values):
                raise AlignmentError(f"The merged {name} overflows {TORCH_NAMES[dtype]}.")
            writer.write(name, part.start, stored)
            lost += squared_norm(decode(stored[::8]) - values[::8])
        return lost

    def hash_instruct() -> float:
        instruct.digest()
        return 0.0

    tasks: list[Callable[[], float]] = [hash_instruct, *(partial(write, name) for name in layout)]
    threads = 1 if g.rotates and is_large(g.architecture) else 4
    with in_parallel(lambda task: task(), tasks, threads) as results:
        return sum(progress(results, "Merging", len(tasks)))


def _notes(sources: Sources, g: Map, frame: Frame, rounding_error: float) -> tuple[str, ...]:
    notes = []
    if not sources.same_vocabulary:
        notes.append("The vocabulary differs from the instruct model's, so it needs a new gate.")
    elif frame == "fork" and not g.is_identity:
        notes.append("Existing gates do not fit the fork's coordinates; --frame base keeps them.")
    if added := sources.chat.appended:
        notes.append(f"Added the instruct model's tokens {', '.join(added)}.")
    if not sources.chat.template:
        notes.append("The instruct model has no chat template, so the merged model has none.")
    ours, theirs = (_rope_theta(model.config) for model in (sources.fork, sources.instruct))
    if ours != theirs:
        notes.append(f"Kept the fork's rope_theta of {ours:g}; the instruct model's is {theirs:g}.")
    if rounding_error > 0.1:
        share = f"{rounding_error:.0%} of the chat vector's norm"
        notes.append(f"Rounding the output added noise of {share}; --dtype float32 avoids it.")
    return tuple(notes)


def _rope_theta(config: dict[str, Any]) -> float:
    nested = (config.get("rope_parameters") or {}).get("rope_theta")
    return float(nested or config.get("rope_theta") or 10_000)
