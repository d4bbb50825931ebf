"""Reads checkpoints through transformers, and turns its failures into plain messages."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from alignment.hub import stand_in
from service.errors import InvalidInput
from service.model.placement import Placement


def load(auto_class: Any, name: str, **options: Any) -> Any:
    """`auto_class.from_pretrained`, never running code that came with the checkpoint."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InvalidInput(f"Cannot load the model {name}: there is no such folder.")
    try:
        source = name if Path(name).is_dir() else str(stand_in(name) or name)
        return auto_class.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise InvalidInput(
                f"{name} is a gated model. Accept its licence at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        raise InvalidInput(f"Cannot load the model {name}: {error}") from error


def load_weights(auto_class: Any, name: str, **options: Any) -> Any:
    """Load a model frozen. transformers fills missing weights at random; this refuses them."""
    model, report = load(auto_class, name, output_loading_info=True, **options)
    # An encoder's pooler is often absent from its checkpoint, and is never read here.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise InvalidInput(f"{name} lacks {len(missing)} weights, the first being {missing[0]}.")
    for layer in model.modules():
        # bitsandbytes repacks 4-bit layers for AVX-512, and crashes on sizes that do not tile.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = not (
                layer.in_features % 64 or layer.out_features % 32
            )
    return model.eval().requires_grad_(False)


def placed(placement: Placement) -> dict[str, Any]:
    """The options that make transformers load a model there, in NF4 if 4 bits are asked for."""
    options: dict[str, Any] = {"dtype": placement.dtype, "device_map": {"": placement.device}}
    if placement.quantization in ("nf4", "int4"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=placement.dtype,
        )
    return options
