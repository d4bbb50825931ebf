"""Recovers g from a fully scrambled SmolLM2-135M fork with 10% noise, and scores the merges.

python -m benchmarks.recovery
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from alignment.fitting import fit
from alignment.verification import verify
from benchmarks.forks import noisy_fork, save_fork, scramble, smollm2


def main(root: Path) -> None:
    base, instruct = smollm2("135M")
    fork = noisy_fork(base, 0.1)
    print("fork       fit (s)  entries recovered  chat loss: fork  unaligned  aligned")
    for name in ("plain", "permuted", "rotated"):
        model, truth = (fork, {}) if name == "plain" else scramble(fork, rotate=name == "rotated")
        folder = save_fork(model, base, root / name)
        start = time.perf_counter()
        g = fit(folder, base)
        seconds = time.perf_counter() - start
        # A fitted rotation is close, not equal; its effect shows in the loss.
        exact = [key for key in truth if not (key == "residual" and g.rotates)]
        right = sum(np.sum(getattr(g, key) == truth[key].numpy()) for key in exact)
        entries = (
            f"{right} of {sum(truth[key].numel() for key in exact)}"
            if truth
            else g.is_identity * "the identity"
        )
        losses = [row.chat_loss for row in verify(base, instruct, folder, g=g, scales=[1]).rows]
        print(
            f"{name:9}  {seconds:7.1f}  {entries:>17}", "{:16.3f}  {:9.3f}  {:7.3f}".format(*losses)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
