"""The activations that several front ends share. Each takes a tensor or one element."""

import math

from engine import ir
from engine.ir.functions import X


def silu(x: X, alpha: float = 1.0) -> X:
    return x * ir.sigmoid(x if alpha == 1 else x * alpha)


def gelu(x: X, approximate: str = "none") -> X:
    if approximate == "none":
        return 0.5 * x * (1 + ir.erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel below zero.
        return x * ir.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    raise ir.invalid(f"approximate must be none or tanh, not {approximate!r}")


def softplus(x: X) -> X:
    return ir.maximum(x, 0) + ir.log1p(ir.exp(-abs(x)))
