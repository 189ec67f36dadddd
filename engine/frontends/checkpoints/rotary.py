"""The angles by which rotary embeddings turn each pair of a head, at each position."""

import math
from collections.abc import Callable

import numpy as np

from devices.kernel.dtypes import Array
from engine.errors import ModelError, UnsupportedError
from engine.files.documents import Document

#: Takes its settings, each pair's radians a position, and the base of their progression. Gives the
#: new radians, and a gain for the cosines and sines.
Scaling = Callable[[Document, Array, float], tuple[Array, float]]

_TRAINED = "original_max_position_embeddings"
_MOST_ANGLES = 1 << 28


def rotary_tables(config: Document, head_size: int, context: int) -> tuple[Array, Array]:
    """The cosines and the sines, `[context, head_size / 2]`."""
    # Newer files keep everything under one key.
    given = config.section(
        "rope_scaling" if config.get("rope_scaling", dict) else "rope_parameters"
    )
    outer = {key: config.entries.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    settings = Document({_TRAINED: context} | outer | given.entries, given.label)
    kind = settings.get("rope_type", str) or settings.need("type", str, "default")
    if kind not in _SCALINGS:
        known = ", ".join(_SCALINGS)
        raise UnsupportedError(f"the rope scaling {kind!r} is not implemented; {known} are")
    if settings.need("partial_rotary_factor", float, 1.0) != 1:
        raise UnsupportedError("partial_rotary_factor is not implemented")
    if context * head_size // 2 > _MOST_ANGLES:
        raise ModelError(f"{config.label}: max_position_embeddings is too large, at {context}")
    base = settings.positive("rope_theta", float, 10000.0)
    speeds, gain = _SCALINGS[kind](
        settings, base ** -(np.arange(0, head_size, 2) / head_size), base
    )
    # In float32, as the models were trained.
    angles = np.outer(np.arange(context, dtype=np.float32), speeds.astype(np.float32))
    return np.cos(angles) * gain, np.sin(angles) * gain


def _slowed(settings: Document, speeds: Array, share: Array | float) -> Array:
    """`share` of each speed is divided by the factor."""
    share = np.clip(share, 0, 1)
    slowed: Array = speeds * (1 - share + share / settings.positive("factor", float))
    return slowed


def _llama3(settings: Document, speeds: Array, base: float) -> tuple[Array, float]:
    """Slows the pairs that made few turns within the trained length."""
    turns = speeds * settings.positive(_TRAINED, int) / math.tau
    few, many = (settings.positive(f"{end}_freq_factor", float) for end in ("low", "high"))
    return _slowed(settings, speeds, (many - turns) / max(many - few, 1e-9)), 1.0


def _yarn(settings: Document, speeds: Array, base: float) -> tuple[Array, float]:
    """Likewise, but with a ramp over the pairs' numbers, and with sharper attention."""
    trained, pairs = settings.positive(_TRAINED, int), len(speeds)
    first, last = (
        pairs * math.log(trained / math.tau / settings.positive(key, float, turns), base)
        for key, turns in (("beta_fast", 32.0), ("beta_slow", 1.0))
    )
    if settings.need("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    growth = 0.1 * math.log(max(settings.positive("factor", float), 1))
    above, below = settings.get("mscale", float), settings.get("mscale_all_dim", float)
    gain = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    ramp = (np.arange(pairs) - first) / ((last - first) or 1e-3)
    return _slowed(settings, speeds, ramp), settings.positive("attention_factor", float, gain)


_SCALINGS: dict[str, Scaling] = {
    "default": lambda settings, speeds, base: (speeds, 1.0),
    "linear": lambda settings, speeds, base: (_slowed(settings, speeds, 1.0), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
