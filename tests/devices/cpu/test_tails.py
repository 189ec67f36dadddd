"""Masked loads and stores touch nothing past a row, for every tail, dtype and instruction set."""

import ctypes
import re

import numpy as np
import pytest

from devices.cpu import jit
from devices.cpu.codegen.builder import POINTER, Procedure, module_text
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.operations import stored_type
from devices.cpu.codegen.pointers import Pointer
from devices.cpu.machine import ARCHITECTURES
from devices.cpu.target import CpuTarget
from devices.kernel.dtypes import BOOL, F32, I8, I16, I32, I64, NATIVE, U8, limits
from devices.kernel.expr import load
from devices.kernel.kernels import Kernel, Loops, Store
from devices.kernel.symbolic import var
from engine import ir
from tests.devices.harness import S0, blank, fenced, fold, random, run

DTYPES = sorted(NATIVE, key=str)


def converting(counter, source, target):
    return (Store(1, counter, load(0, source, counter).cast(target)),)


def tails_of(machine, source, target):
    """A function for each tail, whose mask is then a constant."""
    functions = []
    for tail in range(1, machine.lanes):
        fn = Procedure(f"tail{tail}", machine.features, POINTER, POINTER)
        buffers = [Pointer(p, stored_type(d)) for p, d in zip(fn.parameters, (source, target))]
        counter = var("i", tail)
        for here in Emitter(fn, machine.lanes, buffers, buffers[0], {}).vectors(counter, 0, tail):
            here.store(converting(counter, source, target))
        functions.append(fn)
    return module_text(functions)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_fixed_tail_stops_at_a_guard_page(any_cpu, dtype):
    for source, target in [(I64, dtype), (I32, dtype), (dtype, I32), (F32, dtype)]:
        library = jit.Library([jit.object_code(tails_of(any_cpu, source, target), any_cpu)])
        for tail in range(1, any_cpu.lanes):
            x, y = fenced(np.arange(1, tail + 1).astype(source)), fenced(np.zeros(tail, target))
            function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
            function(library.address(f"tail{tail}"))(x.ctypes.data, y.ctypes.data)
            np.testing.assert_array_equal(y, x.astype(target))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_free_tail_stops_at_a_guard_page(any_cpu, dtype):
    i = var("i", S0)
    for source, target in [(I32, dtype), (dtype, I32)]:
        for length in range(1, 2 * any_cpu.lanes + 2):
            x = np.arange(1, length + 1).astype(source)
            body = Loops((i,), converting(i, source, target))
            (got,) = run(body, [x], [blank(length, dtype=target)], [length])
            np.testing.assert_array_equal(got, x.astype(target))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_avx512_keeps_the_mask_of_every_tail(dtype):
    """This needs no AVX-512. An access that has lost its mask may have the wrong width."""
    machine = ARCHITECTURES["avx512"]
    for source, target in [(I64, dtype), (I32, dtype), (dtype, I64)]:
        listing = jit.assembly(tails_of(machine, source, target), machine)
        accesses = re.findall(r".*\(%r[sd]i\).*", listing)
        assert len(accesses) >= 2 * (machine.lanes - 1)
        assert [line for line in accesses if "{%k" not in line] == []


@pytest.mark.parametrize("colours", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [BOOL, U8, I16, F32, I64], ids=str)
def test_planes_are_interleaved_up_to_a_guard_page(any_cpu, dtype, colours):
    i, c = var("i", S0), var("c", colours)
    body = Loops((i, c), (Store(1, i * colours + c, load(0, I32, c * S0 + i).cast(dtype)),))
    for length in (1, any_cpu.lanes - 1, any_cpu.lanes, 3 * any_cpu.lanes + 1, 20_000):
        x = random(colours, length, dtype=I32) // 8
        (got,) = run(body, [x], [blank(length, colours, dtype=dtype)], [length])
        np.testing.assert_array_equal(got, x.T.astype(dtype))
    listing = CpuTarget(ARCHITECTURES["avx512"]).source(Kernel(body, (I32, dtype), (S0,)))
    assert (f"store <{16 * colours} x" in listing) == (colours < 5)


@pytest.mark.parametrize("dtype", [U8, I8], ids=str)
@pytest.mark.parametrize("inset", [0, 1])
def test_clipping_to_bytes(any_cpu, dtype, inset):
    """The fold makes it take four vectors at once, as an epilogue does."""
    i, k = var("i", S0), var("k", 2)
    low, high = limits(dtype)[0] + inset, limits(dtype)[1]
    value = ir.clip(fold("add", load(0, I32, k * S0 + i), k), low, high).cast(dtype)
    edges = [
        sign * (1 << bits) + step for sign in (1, -1) for bits in range(30) for step in (-1, 0)
    ]
    x = np.int32([np.resize(edges + list(range(-140, 270)), 611), np.zeros(611)])
    body = Loops((i,), (Store(1, i, value),))
    (got,) = run(body, [x], [blank(611, dtype=dtype)], [611])
    np.testing.assert_array_equal(got, x[0].clip(low, high))
    listing = CpuTarget(ARCHITECTURES["avx512"]).source(Kernel(body, (I32, dtype), (S0,)))
    assert ("packssdw" in listing) == (inset == 0)
