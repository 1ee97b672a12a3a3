"""Hugging Face's Llama: its config.json to and from our `model` section, and the tensors that it holds.

Any option that would change the arithmetic is refused by name. transformers 4 wrote `rope_theta` and `rope_scaling`,
and 5 writes `rope_parameters`. Both are read, and the older layout is written, since both versions load it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megapack.errors import UserError

SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "ffn": "intermediate_size",
    "heads": "num_attention_heads",
    "vocab": "vocab_size",
}
ROPE_SCALING = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
SUPPORTED: dict[str, tuple[Any, ...]] = {  # an option may also be absent or null
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "sliding_window": (),
    "quantization_config": (),
    "auto_map": (),
}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def from_hf(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    for option, values in SUPPORTED.items():
        if config.get(option) is not None and config[option] not in values:
            raise _unsupported(where, option, config[option], repr(values[0]) if values else "a model without it")
    _require(config, ["model_type", *SIZES.values()], where)
    model = {ours: config[theirs] for ours, theirs in SIZES.items()}
    for ours, theirs in SIZES.items():
        if type(model[ours]) is not int or model[ours] < 1:
            raise UserError(f"{where}: {theirs}={model[ours]!r} is not a positive integer. Correct it.")
    if config.get("head_dim") not in (None, model["hidden"] / model["heads"]):
        raise _unsupported(where, "head_dim", config["head_dim"], "hidden_size / num_attention_heads")
    return {
        **model,
        "kv_heads": config.get("num_key_value_heads") or model["heads"],
        "tied": bool(config.get("tie_word_embeddings", False)),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        **_read_rope(config, where),
    }


def _read_rope(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(section) or {}
    if not isinstance(rope, dict):
        raise _unsupported(where, section, rope, "an object with a rope_type")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise _unsupported(where, f"{section}.rope_type", kind, "'default' and 'llama3'")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(where, f"{section}.partial_rotary_factor", rope["partial_rotary_factor"], "1")
    scaling = None
    if kind == "llama3":
        _require(rope, list(ROPE_SCALING.values()), f"{where}: {section}")
        scaling = {ours: rope[theirs] for ours, theirs in ROPE_SCALING.items()}
    return {"rope_theta": rope.get("rope_theta") or config.get("rope_theta") or 10000.0, "rope_scaling": scaling}


def _require(config: Mapping[str, Any], options: list[str], where: str) -> None:
    if missing := [option for option in options if config.get(option) is None]:
        raise UserError(f"{where} lacks {', '.join(missing)}. Use a model saved by transformers' LlamaForCausalLM.")


def _unsupported(where: str, option: str, value: Any, supported: str) -> UserError:
    return UserError(f"{where}: {option}={value!r} is not supported, only {supported}. Choose a plain Llama model.")


def to_hf(model: Mapping[str, Any]) -> dict[str, Any]:
    scaling = model["rope_scaling"]
    if scaling is not None:
        scaling = {"rope_type": "llama3"} | {theirs: scaling[ours] for ours, theirs in ROPE_SCALING.items()}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: model[ours] for ours, theirs in SIZES.items()},
        "num_key_value_heads": model["kv_heads"] or model["heads"],
        "hidden_act": "silu",
        "tie_word_embeddings": model["tied"],
        "rms_norm_eps": model["norm_eps"],
        "initializer_range": model["init_std"],
        "rope_theta": model["rope_theta"],
        "rope_scaling": scaling,
    }


def tensor_shapes(model: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, ffn = model["hidden"], model["ffn"]
    kv = hidden // model["heads"] * (model["kv_heads"] or model["heads"])
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }
    return {
        EMBEDDING: (model["vocab"], hidden),
        **{f"model.layers.{i}.{name}.weight": shape for i in range(model["layers"]) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        **({} if model["tied"] else {HEAD: (model["vocab"], hidden)}),
    }
