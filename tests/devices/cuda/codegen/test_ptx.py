"""The PTX instructions. Layouts come from CUTLASS's tables, so that a kernel and the emulator
cannot share a mistake."""

from pathlib import Path

import numpy as np
import pytest
from tensor_layouts import atoms_nv, size

from devices import get_device
from devices.cuda import codegen
from devices.kernel.dtypes import BF16, F16, F32, I8, I32, U8, U16, U32
from tests import cuda_emulator
from tests.cuda_emulator import Violation, real_compiler
from tests.devices.harness import open_context

HEADERS = "".join(
    Path(codegen.__file__).with_name(f"{name}.cuh").read_text() + "\n"
    for name in ("scalars", "ptx", "mma")
)
FRAGMENTS = "const Chunk a = b0[lane]; const u32* b = b1[lane].at;"


def source_of(body, arch):
    return f"""typedef int idx;\n#define ARCH {arch}\n{HEADERS}
extern "C" __global__ void trial(Chunk* b0, Chunk* b1, Chunk* b2) {{
  const int lane = threadIdx.x;
  Chunk* const tile = shared_chunks();
  {body}
}}"""


def launch(body, arch, *arrays):
    """Runs one warp, with 32 chunks of shared memory. Gives the last of three arrays."""
    device, context = get_device("cuda:0"), open_context()
    tensors = [context.receive(array) for array in (*arrays[:1] * (3 - len(arrays)), *arrays)]
    source = source_of(body, arch)
    function = device.gpu.load(source, source.encode, "trial")
    device.gpu.launch(function, 1, 32, [t.address for t in tensors], device.queue.stream, 512)
    return context.to_host(tensors[-1])


def table(layout):
    """The position of each value of each lane."""
    return np.array([[layout(t, v) for v in range(size(layout) // 32)] for t in range(32)])


def fragments(matrix, layout):
    held = matrix.ravel("F")[table(layout)]
    return np.pad(held, [(0, 0), (0, 16 // matrix.itemsize - held.shape[1])])


BYTES = atoms_nv.SM80_16x8x32_S32S8S8S32_TN
HALVES = atoms_nv.SM80_16x8x16_F32F16F16F32_TN
WHOLE = "::mma(sums, a, b[0], b[1])"


@pytest.mark.parametrize(
    ("arch", "call", "atom", "left", "right", "instruction"),
    [
        (80, "F16" + WHOLE, HALVES, F16, F16, "HMMA.16816.F32"),
        (75, "F16" + WHOLE, HALVES, F16, F16, "HMMA.1688.F32"),
        (80, "BF16" + WHOLE, atoms_nv.SM80_16x8x16_F32BF16BF16F32_TN, BF16, BF16, ".BF16"),
        (80, "TF32" + WHOLE, atoms_nv.SM80_16x8x8_F32TF32TF32F32_TN, F32, F32, ".TF32"),
        (80, "Bytes<true, true>" + WHOLE, BYTES, I8, I8, "IMMA.16832.S8.S8"),
        (80, "Bytes<false, true>" + WHOLE, BYTES, U8, I8, "IMMA.16832.U8.S8"),
        (75, "Bytes<true, false>" + WHOLE, BYTES, I8, U8, "IMMA.8816.S8.U8"),
        (
            *(75, "mma_f16_k8(sums, a.at[0], a.at[1], b[0])"),
            *(atoms_nv.SM75_16x8x8_F32F16F16F32_TN, F16, F16, "HMMA.1688.F32"),
        ),
        (
            *(75, "mma_bytes_m8<false, false>(sums[0], sums[1], a.at[0], b[0])"),
            *(atoms_nv.SM75_8x8x16_S32S8S8S32_TN, U8, U8, "IMMA.8816.U8.U8"),
        ),
    ],
)
def test_fragments_of_a_product(arch, call, atom, left, right, instruction):
    (m, n, k), total = atom.shape_mnk, I32 if left.itemsize == 1 else F32
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-100, 100, shape).astype(dtype)
        for shape, dtype in [((m, k), left), ((n, k), right), ((m, n), total)]
    )
    name = "i32" if total == I32 else "float"
    body = f"{FRAGMENTS} auto& sums = *({name}(*)[4])(b2 + lane); {call};"
    with cuda_emulator.install(arch=arch) as emulator:
        held = map(fragments, (a, b, c), (atom.a_layout, atom.b_layout, atom.c_layout))
        got = launch(body, arch, *held)
    wanted = a.astype(total) @ b.astype(total).T + c
    np.testing.assert_array_equal(got, fragments(wanted, atom.c_layout))
    assert emulator.counts["tensor_operations"] == 2 * m * n * k
    found = real_compiler.instructions(source_of(body, arch), f"sm_{arch}")
    assert any(instruction in each for each in found), found


@pytest.fixture
def emulator():
    with cuda_emulator.install() as installed:
        yield installed


@pytest.mark.parametrize(
    ("function", "atom"),
    [
        ("load_matrices", atoms_nv.SM75_U32x4_LDSM_N),
        ("load_matrices_transposed", atoms_nv.SM75_U16x8_LDSM_T),
    ],
)
def test_fragments_from_shared_memory(emulator, function, atom):
    named, held = (table(bits)[:, ::16] for bits in (atom.src_layout_bits, atom.dst_layout_bits))
    body = f"tile[lane] = b0[lane]; __syncthreads(); b2[lane] = {function}(tile + lane);"
    np.testing.assert_array_equal(launch(body, 90, named.astype(U16)), held)


@pytest.mark.parametrize(("place", "conflicts"), [("lane", 0), ("lane % 8 * 4", 12)])
def test_bank_conflicts_are_counted(emulator, place, conflicts):
    launch(f"b2[lane] = load_matrices(tile + {place});", 90, np.zeros((32, 4), U32))
    assert emulator.counts["bank_conflicts"] == conflicts


@pytest.mark.parametrize(("pending", "arrived"), [(0, 32), (1, 16), (2, 0)])
def test_a_copy_arrives_only_at_its_wait(emulator, pending, arrived):
    body = f"""tile[lane] = b0[0];
      if (lane < 16) start_copy(tile + lane, b0 + lane, lane != 3);
      commit_copies();
      if (lane >= 16) start_copy(tile + lane, b0 + lane, true);
      commit_copies();
      wait_copies<{pending}>();
      b2[lane] = tile[lane];"""
    data = np.arange(128, dtype=I32).reshape(32, 4)
    wanted = data.copy()
    wanted[3], wanted[arrived:] = 0, -1
    np.testing.assert_array_equal(launch(body, 90, data), wanted)


def test_conversions_round_as_numpy_does(emulator):
    values = np.arange(1 << 16, dtype=U16).view(F16).astype(F32)
    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    edges = np.array([65519.9, 65520, -np.inf, 1e-30], F32)
    x = np.concatenate([values, ties, np.nextafter(ties, 0), edges])
    body = f"""float* x = (float*)b2;
      for (int n = lane; n < {x.size}; n += 32) x[n] = from_half(to_half(x[n]));"""
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(launch(body, 90, x), x.astype(F16).astype(F32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (lane) load_matrices(tile);", "only some of its lanes"),
        ("load_matrices(b0);", "shared memory"),
        ("start_copy(tile + 32, b0, true);", "shared memory"),
        ("load_chunk(b0->at + 1);", "not aligned"),
        ("tile[lane + 1] = b0[0];", "past its dynamic"),
    ],
)
def test_planted_faults(emulator, body, message):
    with pytest.raises(Violation, match=message):
        launch(body, 90, np.zeros((32, 4), U32))
