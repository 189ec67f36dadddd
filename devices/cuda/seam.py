"""Every call into CuPy and nvmath. Addresses and handles cross this seam as plain integers."""

import ctypes
import functools
import importlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from devices.device import DeviceError
from devices.kernel.dtypes import F32, I32, DType, name_of

P = ParamSpec("P")
R = TypeVar("R")

#: The default stream, as CUDA, DLPack and `__cuda_array_interface__` all number it.
LEGACY_STREAM = 1
#: cuBLASLt's working memory; NVIDIA advises this much from Hopper on.
BLAS_WORKSPACE = 32 << 20

_EXTRAS = 'pip install "tensor-engine[cuda13]" (or [cuda12] for a CUDA 12 driver)'
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_COMPUTE_TYPES = {
    "fp32": "COMPUTE_32F",
    "tf32": "COMPUTE_32F_FAST_TF32",
    "fp16": "COMPUTE_32F_FAST_16F",
}
PRECISIONS = tuple(_COMPUTE_TYPES)
_DATA_TYPES = {"float32": 0, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}  # cudaDataType
_GEMM_PLANS = 1024
_GEMM_CANDIDATES = 8
# A kernel that wants more shared memory than this must say so beforehand.
_SHARED_BY_DEFAULT = 48 << 10


class Refused(DeviceError):
    """The GPU or cuBLASLt will not do this piece of work. Nothing was queued, and nothing broke."""


class Libraries:
    """The bindings, each imported when first used. Only the compiler works without a driver."""

    _pid: int | None = None  # The process that initialised CUDA.

    @functools.cached_property
    def runtime(self) -> Any:
        try:
            ctypes.CDLL("libcuda.so.1")  # Far cheaper than asking CuPy.
        except OSError as error:
            raise DeviceError(
                "no NVIDIA driver was found (libcuda.so.1): install one, give the container its "
                'GPUs (docker run --gpus all), or use device="cpu"'
            ) from error
        return _import("cupy_backends.cuda.api.runtime", "CuPy")

    @functools.cached_property
    def driver(self) -> Any:
        return _import("cupy_backends.cuda.api.driver", "CuPy")

    @functools.cached_property
    def nvrtc(self) -> Any:
        return _import("cupy_backends.cuda.libs.nvrtc", "CuPy")

    @functools.cached_property
    def blas(self) -> Any:
        return _import("nvmath.bindings.cublasLt", "nvmath-python")

    @functools.cached_property
    def blas_types(self) -> Any:
        return _import("nvmath.bindings.cublas", "nvmath-python")

    @property
    def forked(self) -> bool:
        return self._pid not in (None, os.getpid())

    def check_process(self) -> None:
        if self.forked:
            raise DeviceError(
                "CUDA cannot be used in a process that was forked after CUDA started: use the "
                '"spawn" start method, or first load a model in the child'
            )

    def count_devices(self) -> int:
        """At least one, or else DeviceError."""
        self.check_process()
        runtime = self.runtime
        remedy = "check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver suits CuPy's CUDA"
        try:
            count: int = runtime.getDeviceCount()
        except RuntimeError as error:
            raise DeviceError(f"no GPU can be used ({error}): {remedy}") from error
        if count == 0:
            raise DeviceError(f"no GPU was found: {remedy}")
        self._pid = os.getpid()
        return count

    def compiler(self) -> tuple[tuple[int, int], tuple[int, ...]]:
        """NVRTC's version, and the architectures that it knows."""
        nvrtc = self.nvrtc
        try:
            return nvrtc.getVersion(), nvrtc.getSupportedArchs()
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"NVRTC cannot be loaded ({error}): {_EXTRAS}") from error

    def compile(self, source: str, options: Sequence[str]) -> tuple[bytes, str]:
        """The machine code and the compiler's log."""
        program = self.nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            self.nvrtc.compileProgram(program, tuple(options))
            return self.nvrtc.getCUBIN(program), self.nvrtc.getProgramLog(program)
        except self.nvrtc.NVRTCError as error:
            log = self.nvrtc.getProgramLog(program)
            raise DeviceError(f"NVRTC refused a generated kernel: {error}\n{log}") from error
        finally:
            self.nvrtc.destroyProgram(program)


def _import(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(f"CUDA needs {package} ({error}): {_EXTRAS}") from error


class Layout(NamedTuple):
    """A batch of column-major matrices. `lead` and `stride` count elements."""

    rows: int
    columns: int
    lead: int
    stride: int


class Gemm(NamedTuple):
    """`d = op(a) @ b`, plus `c` (laid out as `d`) and a bias for each row, and then ReLU.

    `a` and `b` are of the type `operands`, and the rest of the type `result`. Sums are float32, or
    int32 for bytes. `precision` says how float32 operands may be rounded.
    """

    a: Layout
    b: Layout
    d: Layout
    batch: int
    transpose_a: bool
    add_c: bool
    add_bias: bool
    relu: bool
    precision: str
    operands: DType = F32
    result: DType = F32
    #: Which of the library's suggestions to take, counting from its best.
    algorithm: int = 0


def _on_device(
    method: Callable[Concatenate["Gpu", P], R],
) -> Callable[Concatenate["Gpu", P], R]:
    """Makes the GPU current for the call, as other libraries in this thread must not notice."""

    @functools.wraps(method)
    def call(gpu: "Gpu", /, *args: P.args, **kwargs: P.kwargs) -> R:
        gpu.libraries.check_process()
        runtime, driver = gpu.runtime, gpu.driver
        previous = driver.ctxGetCurrent()
        try:
            runtime.setDevice(gpu.index)
            return method(gpu, *args, **kwargs)
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(f"cuda:{gpu.index} is out of memory") from error
            raise DeviceError(f"cuda:{gpu.index} failed in {method.__name__}: {error}") from error
        finally:
            if previous:
                driver.ctxSetCurrent(previous)

    return call


class Gpu:
    """One device. Calls that take a stream return before their work is done."""

    def __init__(self, libraries: Libraries, index: int) -> None:
        self.libraries, self.index = libraries, index
        self.runtime, self.driver = libraries.runtime, libraries.driver
        properties = self.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.arch = f"sm_{properties['major']}{properties['minor']}"
        self.capacity: int = properties["totalGlobalMem"]
        self.multiprocessors: int = properties["multiProcessorCount"]
        #: The most shared memory that one block may have.
        self.shared_limit: int = properties["sharedMemPerBlockOptin"]
        self._shared_allowed: dict[int, int] = {}
        self._blas_handle = self._blas_workspace = 0
        self._plan = functools.lru_cache(_GEMM_PLANS)(self._new_plan)

    @_on_device
    def allocate(self, nbytes: int) -> int:
        return int(self.runtime.malloc(nbytes))

    @_on_device
    def free(self, address: int) -> None:
        self.runtime.free(address)

    @_on_device
    def allocate_pinned(self, nbytes: int) -> int:
        return int(self.runtime.hostAlloc(nbytes, self.runtime.hostAllocPortable))

    @_on_device
    def free_pinned(self, address: int) -> None:
        self.runtime.freeHost(address)

    @_on_device
    def owner(self, address: int) -> int | None:
        """The index of the device whose memory holds `address`; None for host memory."""
        found = self.runtime.pointerGetAttributes(address)
        on_device = found.type in (self.runtime.memoryTypeDevice, self.runtime.memoryTypeManaged)
        return int(found.device) if on_device else None

    @_on_device
    def create_stream(self) -> int:
        return int(self.runtime.streamCreateWithFlags(self.runtime.streamNonBlocking))

    @_on_device
    def synchronize(self, stream: int) -> None:
        self.runtime.streamSynchronize(stream)

    @_on_device
    def synchronize_all(self) -> None:
        self.runtime.deviceSynchronize()

    @_on_device
    def record(self, stream: int) -> int:
        """An event for the stream's work so far, which one `wait` uses up."""
        event = self.runtime.eventCreateWithFlags(self.runtime.eventDisableTiming)
        self.runtime.eventRecord(event, stream)
        return int(event)

    @_on_device
    def wait(self, stream: int, event: int) -> None:
        self.runtime.streamWaitEvent(stream, event)
        self.runtime.eventDestroy(event)

    @_on_device
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Between any two places: CUDA tells them apart by their addresses."""
        self.runtime.memcpyAsync(target, source, nbytes, self.runtime.memcpyDefault, stream)

    @_on_device
    def zero(self, address: int, nbytes: int, stream: int) -> None:
        self.runtime.memsetAsync(address, 0, nbytes, stream)

    @_on_device
    def load(self, cubin: bytes, names: Sequence[str]) -> dict[str, int]:
        module = self.driver.moduleLoadData(cubin)
        return {name: self.driver.moduleGetFunction(module, name) for name in names}

    @_on_device
    def launch(
        self,
        function: int,
        blocks: int,
        threads: int,
        arguments: Sequence[int],
        stream: int,
        shared: int = 0,
    ) -> None:
        """Each argument is a pointer or a `long long`. `shared` is dynamic shared memory."""
        if shared > self._shared_allowed.get(function, 0):
            self._allow_shared(function, shared)
        # cuLaunchKernel's `extra` list (the arguments' address, that of their size, the end),
        # and behind it the size and the arguments themselves.
        extra = (ctypes.c_int64 * (6 + len(arguments)))()
        at = ctypes.addressof(extra)
        extra[:] = [1, at + 48, 2, at + 40, 0, 8 * len(arguments), *arguments]
        self.driver.launchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, 0, at)

    def _allow_shared(self, function: int, nbytes: int) -> None:
        driver = self.driver
        fixed = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        if fixed + nbytes > self.shared_limit:
            raise Refused(
                f"a kernel needs {fixed + nbytes} bytes of shared memory, "
                f"and cuda:{self.index} allows {self.shared_limit}"
            )
        if fixed + nbytes > _SHARED_BY_DEFAULT:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, attribute, nbytes)
        self._shared_allowed[function] = nbytes

    @_on_device
    def capture(self, stream: int, work: Callable[[], None]) -> int:
        """The graph of what `work` puts on `stream`. None of it runs."""
        self.runtime.streamBeginCapture(stream, self.runtime.streamCaptureModeThreadLocal)
        try:
            work()
        finally:
            graph = self.runtime.streamEndCapture(stream)
        try:
            return int(self.runtime.graphInstantiate(graph))
        finally:
            self.runtime.graphDestroy(graph)

    @_on_device
    def replay(self, graph: int, stream: int) -> None:
        self.runtime.graphLaunch(graph, stream)

    @_on_device
    def destroy_graph(self, graph: int) -> None:
        self.runtime.graphExecDestroy(graph)

    @_on_device
    def gemm(self, gemm: Gemm, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are a, b, c, d and the bias. One call at a time, and all on one stream.

        The first call allocates, so it cannot be captured. Raises Refused if the library has no
        such algorithm.
        """
        blas = self.libraries.blas
        a, b, c, d, bias = addresses
        alignments = tuple(min(address & -address, 256) for address in addresses)
        try:
            plan = self._plan(gemm._replace(algorithm=0), alignments)
            if gemm.algorithm >= len(plan.algorithms):
                raise Refused(f"cuBLASLt has {len(plan.algorithms)} algorithms for {gemm}")
            algorithm = plan.algorithms[gemm.algorithm]
            if gemm.add_bias:
                plan.set_operation("BIAS_POINTER", bias)
            of_a, of_b, of_d = plan.layouts
            alpha, beta = plan.scales, plan.scales + 4
            blas.matmul(
                *(self._blas_handle, plan.operation, alpha, a, of_a, b, of_b, beta, c, of_d, d),
                *(of_d, algorithm, self._blas_workspace, BLAS_WORKSPACE, stream),
            )
        except blas.cuBLASLtError as error:
            raise Refused(f"cuBLASLt failed on {gemm}: {error}") from error

    def _new_plan(self, gemm: Gemm, alignments: tuple[int, ...]) -> "_GemmPlan":
        if not self._blas_handle:
            try:
                self._blas_handle = self.libraries.blas.create()
            except (RuntimeError, OSError) as error:
                raise DeviceError(f"cuBLASLt cannot be loaded ({error}): {_EXTRAS}") from error
        self._blas_workspace = self._blas_workspace or self.runtime.malloc(BLAS_WORKSPACE)
        return _GemmPlan(self.libraries, self._blas_handle, gemm, alignments)


class _GemmPlan:
    """cuBLASLt's descriptors for one product, and the algorithms that it suggests."""

    def __init__(
        self, libraries: Libraries, handle: int, gemm: Gemm, alignments: tuple[int, ...]
    ) -> None:
        self._blas = blas = libraries.blas
        types = libraries.blas_types
        sums = I32 if gemm.result == I32 else F32
        code = {each: _DATA_TYPES[name_of(each)] for each in (sums, gemm.operands, gemm.result)}
        self._scales = np.array([1, gemm.add_c], sums)
        self.scales: int = self._scales.ctypes.data
        compute = _COMPUTE_TYPES[gemm.precision if gemm.operands == F32 else "fp32"]
        compute = "COMPUTE_32I" if sums == I32 else compute
        self.operation = self._create("matmul_desc", types.ComputeType[compute], code[sums])
        self.set_operation("TRANSA", types.Operation["T" if gemm.transpose_a else "N"])
        epilogue = "_".join(["RELU"] * gemm.relu + ["BIAS"] * gemm.add_bias) or "DEFAULT"
        self.set_operation("EPILOGUE", blas.Epilogue[epilogue])
        if gemm.add_bias:
            self.set_operation("BIAS_POINTER", alignments[4])  # The search reads its alignment.
        matrices = [(gemm.a, gemm.operands), (gemm.b, gemm.operands), *[(gemm.d, gemm.result)] * 2]
        self.layouts = [self._layout(each, gemm.batch, code[dtype]) for each, dtype in matrices[:3]]

        preference = self._create("matmul_preference")
        # The other ways to join a split sum round its parts to the result's type.
        whole = blas.ReductionScheme.COMPUTE_TYPE
        limits = {"MAX_WORKSPACE_BYTES": BLAS_WORKSPACE, "REDUCTION_SCHEME_MASK": whole}
        for name, alignment, (layout, dtype) in zip("ABCD", alignments, matrices):
            every_matrix = alignment | dtype.itemsize * layout.stride
            limits[f"MIN_ALIGNMENT_{name}_BYTES"] = every_matrix & -every_matrix
        for name, value in limits.items():
            self._set("matmul_preference", preference, blas.MatmulPreferenceAttribute[name], value)

        self._found = np.zeros(_GEMM_CANDIDATES, blas.matmul_heuristic_result_dtype)
        count = np.zeros(1, np.int32)
        try:
            blas.matmul_algo_get_heuristic(
                *(handle, self.operation, *self.layouts, self.layouts[2], preference),
                *(_GEMM_CANDIDATES, self._found.ctypes.data, count.ctypes.data),
            )
        except blas.cuBLASLtError:
            count[0] = 0  # It has two ways to say that there is none.
        # Each result starts with its algorithm.
        found = [self._found[n:].ctypes.data for n in range(count[0])]
        self.algorithms = [each for each in found if not gemm.add_c or self._out_of_place(each)]

    def set_operation(self, name: str, value: int) -> None:
        self._set("matmul_desc", self.operation, self._blas.MatmulDescAttribute[name], value)

    def _layout(self, layout: Layout, batch: int, dtype: int) -> int:
        handle = self._create("matrix_layout", dtype, layout.rows, layout.columns, layout.lead)
        if batch > 1:
            attributes = self._blas.MatrixLayoutAttribute
            self._set("matrix_layout", handle, attributes.BATCH_COUNT, batch)
            self._set("matrix_layout", handle, attributes.STRIDED_BATCH_OFFSET, layout.stride)
        return handle

    def _create(self, kind: str, *arguments: int) -> int:
        handle: int = getattr(self._blas, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(self._blas, f"{kind}_destroy"), handle).atexit = False
        return handle

    def _set(self, kind: str, handle: int, attribute: int, value: int) -> None:
        data = np.array([value], getattr(self._blas, f"get_{kind}_attribute_dtype")(attribute))
        getattr(self._blas, f"{kind}_set_attribute")(
            handle, attribute, data.ctypes.data, data.nbytes
        )

    def _out_of_place(self, algorithm: int) -> bool:
        attribute = self._blas.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
        answer, written = np.zeros(1, np.int32), np.zeros(1, np.uint64)
        self._blas.matmul_algo_cap_get_attribute(
            algorithm, attribute, answer.ctypes.data, answer.nbytes, written.ctypes.data
        )
        return bool(answer[0])
