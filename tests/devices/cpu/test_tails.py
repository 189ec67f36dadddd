"""Masked loads and stores touch nothing past a row, for every tail, dtype and instruction set."""

import ctypes
import re

import numpy as np
import pytest

from devices.cpu import jit
from devices.cpu.codegen.builder import POINTER, Procedure, module_text
from devices.cpu.codegen.emitter import Emitter
from devices.cpu.codegen.memory import Pointer
from devices.cpu.codegen.operations import stored_type
from devices.cpu.machine import ARCHITECTURES
from devices.kernel.dtypes import F32, I32, I64, NATIVE
from devices.kernel.expr import load
from devices.kernel.kernels import Loops, Store
from devices.kernel.symbolic import var
from tests.devices.harness import S0, blank, fenced, run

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
