"""What is compiled for Arm, and how its features are found. None of this needs an Arm processor."""

import ctypes
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from devices.cpu import backend, jit
from devices.cpu.codegen import library_source
from devices.cpu.codegen.gemm.quantised_weights import Blocks
from devices.cpu.machine import ARCHITECTURES
from devices.cpu.target import CpuTarget
from devices.kernel.formats import Codes
from devices.system import arm
from engine.frontends.common.gguf_blocks import BLOCK_TYPES
from tests.engine.passes.weights import samples

SPILL = r"\t[qds]\d+.*\[sp.*|\{ *v\d+.*\[sp.*"


def blocks(format, vectors):
    return Blocks.of(format, vectors, ("uint8", "float16")).name


def loops_with(instruction, listing):
    blocks = re.split(r"LBB\w+:|\t(?:b\.\w+|[ct]bn?z)\t", listing)
    return [block for block in blocks if re.search(rf"\t{instruction}\b", block)]


@pytest.mark.parametrize(
    ("name", "cpu", "library", "instruction"),
    [
        ("neon", "generic", "tiles_i16", "smlal"),
        ("neon", "cortex-a72", "tiles_i16_i8", "smlal"),
        ("neon", "generic", blocks(Codes(4, 32, 0), 4), "smlal"),
        ("neon", "cortex-a72", blocks(Codes(8, 32, 0), 3), "smlal"),
        ("dotprod", "generic", "tiles_i8_signed", "sdot"),
        ("dotprod", "apple-m1", "tiles_i8_signed", "sdot"),
        ("dotprod", "neoverse-n1", blocks(Codes(4, 32, 0), 4), "sdot"),
        ("dotprod", "apple-m1", blocks(Codes(4, 32, 0), 3), "sdot"),
        ("dotprod", "generic", blocks(Codes(8, 32, 0), 4), "sdot"),
        ("i8mm", "neoverse-v1", "tiles_i8_matrices", "usmmla"),
        ("i8mm", "generic", blocks(Codes(4, 32, 0), 4), "smmla"),
        ("i8mm", "apple-m2", blocks(Codes(4, 32, 0), 3), "smmla"),
        ("i8mm", "generic", blocks(Codes(2, 32, 0), 2), "smmla"),
        ("i8mm", "neoverse-v2", blocks(Codes(8, 32, 0), 3), "smmla"),
        ("dotprod", "neoverse-n1", blocks(BLOCK_TYPES["Q6_K"].format, 4), "sdot"),
        ("i8mm", "neoverse-v2", blocks(BLOCK_TYPES["IQ4_XS"].format, 4), "smmla"),
        ("i8mm", "neoverse-v1", "tiles_bf16", "bfdot"),
    ],
)
def test_tiles_use_their_instruction_and_do_not_spill(name, cpu, library, instruction):
    machine = replace(ARCHITECTURES[name], cpu=cpu)
    if cpu.startswith("apple"):
        machine = replace(machine, triple="arm64-apple-darwin")
    listing = jit.assembly(library_source(library, machine), machine)
    _, *parts = re.split(r"^_?(tiles_\w+_\d(?:x\d)?):", listing, flags=re.MULTILINE)
    assert len(parts) >= 8
    for label, tile in zip(parts[::2], parts[1::2]):
        # A few rows of blocks are too few for products of matrices.
        loops = loops_with("sdot" if name == "i8mm" and "_panel_" in label else instruction, tile)
        assert loops and not re.findall(SPILL, "".join(loops))
    if instruction in ("sdot", "smlal"):  # They read a row's word from its lane.
        assert not re.findall(r"\t(?:dup|ld1r)\b.*", "".join(loops_with(instruction, listing)[-1:]))


@pytest.mark.parametrize(("dtype", "instruction"), [("float16", "fcvtl"), ("bfloat16", "shll")])
def test_halves_are_widened_a_vector_at_a_time(dtype, instruction, monkeypatch):
    machine = ARCHITECTURES["neon"]
    monkeypatch.setattr(backend, "host", lambda: machine)
    monkeypatch.setattr(backend.CpuContext, "load", lambda *_: None)
    (launch,) = samples.launches(samples.halves(256, 32, dtype).load())
    listing = jit.assembly(CpuTarget(machine).source(launch.kernel), machine)
    loops = loops_with("fmla", listing)
    assert loops and not re.findall(SPILL, "".join(loops))
    assert all(re.search(rf"\t{instruction}2?\tv\d+\.4s", loop) for loop in loops)


@pytest.mark.parametrize(
    ("known", "wanted"),
    [
        ({}, []),
        ({"DotProd": 1, "I8MM": 0, "BF16": 0}, ["dotprod"]),
        ({"DotProd": 1, "I8MM": 1, "BF16": 1}, ["dotprod", "i8mm", "bf16"]),
    ],
)
def test_macos_is_asked_by_name(known, wanted, monkeypatch):
    answers = {f"hw.optional.arm.FEAT_{name}".encode(): has for name, has in known.items()}

    def sysctlbyname(name, answer, size, *_):
        if name not in answers or size[0] != 4:
            return -1
        answer[0] = answers[name]
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
        found = arm.extensions()
    assert found == wanted
