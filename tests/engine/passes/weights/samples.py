"""Weights in each of ONNX's spellings, with the numbers that they stand for."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx.defs import onnx_opset_version

import engine
from devices.kernel.kernels import Product
from engine.frontends.onnx.ops.contrib.block_quantised import _NF4
from tests.devices.harness import fenced
from tests.engine.frontends.onnx.harness import model_of, normal


class Sample(NamedTuple):
    """`nodes` make `y` of `x`, as `x @ numbers`."""

    nodes: str
    weights: dict
    numbers: np.ndarray

    def load(self, **settings):
        text = f"g (float[M,{len(self.numbers)}] x) => (y) {{ {self.nodes} }}"
        return engine.load(
            model_of(text, min(25, onnx_opset_version()), self.weights),
            **{"device": "cpu"} | settings,
        )


def in_bytes(codes, bits):
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (8 // bits))]).astype(np.uint8)
    return sum(codes[:, n :: 8 // bits] << n * bits for n in range(8 // bits))


def n_bits(k, n, bits=4, block=32, zeros=None, level=0, scales="float32", extreme=False):
    rng, blocks = np.random.default_rng([k, n]), -(-k // block)
    codes = rng.integers(0, 1 << bits, (n, blocks * block))
    codes[: n // 2] |= extreme * ((1 << bits) - 1)
    factors = normal(n, blocks).astype(ml_dtypes.bfloat16 if scales == "bfloat16" else scales)
    zero = rng.integers(0, 1 << bits, (n, blocks)) + 0.25 * (zeros == "float")
    weights = {"b": in_bytes(codes, bits).reshape(n, blocks, -1), "s": factors}
    if zeros:
        weights["z"] = zero.astype("f4") if zeros == "float" else in_bytes(zero.astype(int), bits)
    zero = zero.repeat(block, 1) if zeros else 1 << bits - 1
    numbers = (codes - zero) * factors.astype(float).repeat(block, 1)
    nodes = f"""y = com.microsoft.MatMulNBits <K = {k}, N = {n}, bits = {bits},
        block_size = {block}, accuracy_level = {level}> (x, b, s{", z" * bool(zeros)})"""
    return Sample(nodes, weights, numbers[:, :k].T)


def dequantised(k, n, dtype, block=0, axis=0, zeros=False):
    """With no block, `axis` has a scale for each position, and None one in all."""
    rng, dtype = np.random.default_rng([k, n]), np.dtype(getattr(ml_dtypes, dtype, dtype))
    shape = (
        [-(-size // block) if a == axis else size for a, size in enumerate((k, n))] if block else []
    )
    shape = shape or ([] if axis is None else [(k, n)[axis]])

    def codes(*sizes):
        if "float" in dtype.name:
            return (2 * rng.standard_normal(sizes)).astype(dtype)
        info = ml_dtypes.iinfo(dtype)
        return rng.integers(info.min, info.max + 1, sizes).astype(dtype)

    def spread(factor):
        factor = np.asarray(factor).astype(float)
        return (
            factor.repeat(block, axis)[:k, :n]
            if block
            else factor[..., None]
            if axis == 0
            else factor
        )

    weights = {"b": codes(k, n), "s": normal(*shape), "z": codes(*shape)}
    numbers = (weights["b"].astype(float) - zeros * spread(weights["z"])) * spread(weights["s"])
    nodes = f"w = DequantizeLinear <axis = {axis or 0}, block_size = {block}> (b, s{', z' * zeros})"
    return Sample(f"{nodes} y = MatMul(x, w)", weights, numbers)


def halves(k, n, dtype):
    stored = normal(n, k).astype(getattr(ml_dtypes, dtype, dtype))
    nodes = "w = Cast <to = 1> (b) y = Gemm <transB = 1> (x, w)"
    return Sample(nodes, {"b": stored}, stored.astype(float).T)


def bnb4(k, n, block):
    codes = np.random.default_rng([k, n]).integers(0, 16, n * k)
    scales, packed = normal(-(-n * k // block)), in_bytes(codes[None], 4)[0]
    numbers = np.array(_NF4)[codes] * scales.repeat(block)[: n * k]
    nodes = f"""y = com.microsoft.MatMulBnb4
        <K = {k}, N = {n}, block_size = {block}, quant_type = 1> (x, b, s)"""
    return Sample(nodes, {"b": packed >> 4 | packed << 4, "s": scales}, numbers.reshape(n, k).T)


def guarded_run(model, x, like):
    """Neither the input nor the result has a byte after it that can be touched."""
    buffer = fenced(np.zeros(like.shape, like.dtype))
    return model.invoke("main", {model.inputs[0].name: fenced(x)}, outputs=[buffer])[0]


def launches(model):
    return [x for placed in model.executable.code.segments for x in placed.segment.launches]


def products(model):
    return [x.kernel.body for x in launches(model) if isinstance(x.kernel.body, Product)]


def held_bytes(model):
    return sum(constant.array.nbytes for constant in model.executable.code.constants)
