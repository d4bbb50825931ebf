"""Where a model runs, and in which number formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from service.errors import InvalidInput
from service.options import Quantization


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    """Of activations and of the weights that are not quantised."""
    quantization: Quantization

    @classmethod
    def choose(cls, device: str | None = None, quantization: Quantization = "auto") -> "Placement":
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        name = "cuda:0" if device == "cuda" else device or [*gpus, "cpu"][0]
        if name not in (*gpus, "cpu"):
            known = ", ".join([*gpus, "cpu"])
            raise InvalidInput(f"There is no device {device!r}; this machine has: {known}.")
        if name == "cpu":
            chosen = "int5" if quantization == "auto" else quantization
            return cls(torch.device(name), torch.float32, chosen)
        if quantization in ("int5", "int8"):
            raise InvalidInput(
                f"{quantization} runs on the CPU only; choose auto, int4, nf4 or none."
            )
        recent = torch.cuda.get_device_capability(name)[0] >= 8
        usual: Quantization = "int4" if recent else "nf4"
        half = torch.bfloat16 if recent else torch.float16
        return cls(torch.device(name), half, usual if quantization == "auto" else quantization)

    def put(self, tensor: Tensor) -> Tensor:
        """A copy, so that rewriting a memory-mapped checkpoint cannot change a loaded model."""
        return tensor.detach().to(self.device, self.dtype, copy=True)


def upload(array: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """The array on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Any]:
    """Start to copy a tensor to the host. The result waits for that copy, and gives its list."""
    if tensor.is_cpu:
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> Any:
        copied.synchronize()
        return copy.tolist()

    return wait
