"""Layers, as plain functions of `engine.ir` values, for model families and operators alike."""

from engine.nn.activations import gelu, silu, softplus
from engine.nn.norms import affine, layer_norm, lp_normalised, moments, rms_norm, standardised
from engine.nn.rope import rope
from engine.nn.sdpa import ScoreMod, attention, join_heads, keep, softcap, split_heads, window

__all__ = [
    "ScoreMod", "affine", "attention", "gelu", "join_heads", "keep", "layer_norm", "lp_normalised",
    "moments", "rms_norm", "rope", "silu", "softcap", "softplus", "split_heads", "standardised",
    "window",
]  # fmt: skip
