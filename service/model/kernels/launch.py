"""What the Triton kernels share: overlapped launches, and joining work that was split."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_COUNTERS = 4096


@cache
def overlapping(device: torch.device) -> dict[str, Any]:
    """Launch options. From Hopper on, a kernel may start while the one before it finishes."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"OVERLAP": True, "launch_pdl": True} if able else {"OVERLAP": False}


@cache
def processors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"  # Else this is Triton's interpreter, in a test.
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 8


@cache
def counters(device: torch.device) -> Tensor:
    """Zeros for `is_last`, which leaves them zero. Only grids of a few waves are ever split."""
    return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this call a kernel must write nothing, and read nothing that is being computed."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start to bring these lines into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [addresses.to(tl.int64)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def is_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Whether all other parts have stored their results, which this program should then join."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    if last:
        tl.store(counter, 0)
    return last
