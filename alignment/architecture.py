"""Every tensor of every supported architecture, and what its axes mean."""

from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from alignment.errors import AlignmentError

Axis = Literal["vocabulary", "residual", "gate", "up", "query", "kv", "head"]
"""`gate` and `up` are both the MLP's hidden axis; only `up` may change sign."""

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FINAL_NORM = "model.norm.weight"
IGNORED_SUFFIX = "rotary_emb.inv_freq"  # Old checkpoints stored this buffer.

_BEFORE_ATTENTION, _BEFORE_MLP = "input_layernorm.weight", "post_attention_layernorm.weight"

# Each linear layer's output axis, input axis, and the norm whose gain scales its input.
_LINEARS: dict[str, tuple[Axis, Axis, str | None]] = {
    "self_attn.q_proj": ("query", "residual", _BEFORE_ATTENTION),
    "self_attn.k_proj": ("kv", "residual", _BEFORE_ATTENTION),
    "self_attn.v_proj": ("kv", "residual", _BEFORE_ATTENTION),
    "self_attn.o_proj": ("residual", "query", None),
    "mlp.gate_proj": ("gate", "residual", _BEFORE_MLP),
    "mlp.up_proj": ("up", "residual", _BEFORE_MLP),
    "mlp.down_proj": ("residual", "up", None),
}
_ATTENTION, _MLP = tuple(_LINEARS)[:4], tuple(_LINEARS)[4:]


class _Family(NamedTuple):
    biases: dict[str | None, tuple[str, ...]]
    """The layers that have a bias when a config flag is set; under None, always."""
    head_norms: tuple[str, ...] = ()
    head_dim: int | None = None


FAMILIES = {
    "llama": _Family({"attention_bias": _ATTENTION, "mlp_bias": _MLP}),
    "mistral": _Family({}),
    "qwen2": _Family({None: _ATTENTION[:3]}),
    "qwen3": _Family({"attention_bias": _ATTENTION}, ("q_norm", "k_norm"), 128),
}


class Role(NamedTuple):
    axes: tuple[Axis, ...]
    layer: int | None = None
    norm: str | None = None
    """The gain that scales this tensor's input."""
    is_gain: bool = False


@dataclass(frozen=True)
class Architecture:
    """What two checkpoints must share for a map to exist between them."""

    family: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    biases: tuple[str, ...]

    @classmethod
    def from_config(cls, name: str, config: dict[str, Any]) -> "Architecture":
        family = FAMILIES.get(str(config.get("model_type")))
        if family is None:
            raise AlignmentError(
                f"{name} has the architecture {config.get('model_type')!r}; "
                f"the supported ones are {', '.join(FAMILIES)}."
            )
        if config.get("quantization_config"):
            raise AlignmentError(f"{name} is quantised; give the unquantised checkpoint.")

        def size(key: str, default: int | None = None) -> int:
            value = config.get(key) or default
            if not isinstance(value, int) or value < 1:
                raise AlignmentError(f"The config of {name} has no valid {key}.")
            return value

        width, heads = size("hidden_size"), size("num_attention_heads")
        flagged = [parts for flag, parts in family.biases.items() if not flag or config.get(flag)]
        return cls(
            family=config["model_type"],
            layers=size("num_hidden_layers"),
            width=width,
            mlp_width=size("intermediate_size"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", family.head_dim or width // heads),
            biases=sum(flagged, ()),
        )

    def differences(self, other: "Architecture") -> list[str]:
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return [f"{name} {a} against {b}" for name, a, b in pairs if a != b]

    def shape(self, role: Role, vocabulary: int) -> tuple[int, ...]:
        sizes: dict[Axis, int] = {
            "vocabulary": vocabulary,
            "residual": self.width,
            "gate": self.mlp_width,
            "up": self.mlp_width,
            "query": self.heads * self.head_dim,
            "kv": self.kv_heads * self.head_dim,
            "head": self.head_dim,
        }
        return tuple(sizes[axis] for axis in role.axes)

    def roles(self) -> dict[str, Role]:
        roles = {EMBEDDING: Role(("vocabulary", "residual"))}
        for layer in range(self.layers):
            prefix = layer_prefix(layer)
            for gain in (_BEFORE_ATTENTION, _BEFORE_MLP):
                roles[prefix + gain] = Role(("residual",), layer, is_gain=True)
            for part, (output, source, norm) in _LINEARS.items():
                roles[f"{prefix}{part}.weight"] = Role(
                    (output, source), layer, norm and prefix + norm
                )
                if part in self.biases:
                    roles[f"{prefix}{part}.bias"] = Role((output,), layer)
            for part in FAMILIES[self.family].head_norms:
                roles[f"{prefix}self_attn.{part}.weight"] = Role(("head",), layer)
        roles[FINAL_NORM] = Role(("residual",), is_gain=True)
        roles[HEAD] = Role(("vocabulary", "residual"), norm=FINAL_NORM)
        return roles


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."
