"""Chooses among a kernel's candidates: by a fixed rule, or by checking and timing them here."""

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from devices.cache import DiskCache, source_digest
from devices.cuda.bindings import Gemm, Refused
from devices.cuda.calls import Call, Loader, Way, bind
from devices.cuda.codegen import PLAIN, Code, KernelCall
from devices.cuda.state import Session
from devices.cuda.target import CudaTarget
from devices.cuda.trial import Operand, Trial
from devices.device import Choice, DeviceError
from devices.kernel.kernels import Kernel

#: The seconds, compiling included, after which a model starts no more trials. A later load of it
#: goes on where this one stopped.
BUDGET = 20.0
_MOST_ALGORITHMS = 4
# A candidate must be this much faster to replace the fixed choice, so that noise does not.
_WORTH_CHANGING = 1.03

_log = logging.getLogger(__name__)


@dataclass
class _Findings:
    """What a trial found. With no `seconds`, it was cut short and must be made again."""

    seconds: dict[Way, float] = field(default_factory=dict)
    dropped: set[Way] = field(default_factory=set)

    def encoded(self) -> bytes:
        return json.dumps([list(self.seconds.items()), sorted(self.dropped)]).encode()

    @classmethod
    def decoded(cls, data: bytes | None) -> "_Findings":
        timed, dropped = json.loads(data) if data else ([], [])
        return cls({Way(*way): s for way, s in timed}, {Way(*way) for way in dropped})


class Tuner:
    """For one context. Its methods are called with the queue's lock held, but for the reports."""

    def __init__(
        self, session: Session, target: CudaTarget, cache: DiskCache, load: Loader
    ) -> None:
        self._session, self._target, self._cache, self._load = session, target, cache, load
        self._gpu = session.queue.gpu
        self.is_on = False
        self._spent = 0.0
        self._findings: dict[str, _Findings] = {}
        self._refused: dict[str, set[Way]] = {}

    def ranking(
        self, kernel: Kernel, sizes: tuple[int, ...], operands: Sequence[Operand], scratch: int
    ) -> list[Way]:
        """The ways to run a launch, the best first. The work that writes its inputs is queued."""
        if self.is_on:
            key = self._key(kernel, sizes)
            if key not in self._findings:
                found = self._findings[key] = _Findings.decoded(self._cache.get(key))
                if not found.seconds and self._spent < BUDGET:
                    self._tune(key, kernel, sizes, operands, scratch)
        return self._ranked(kernel, sizes)

    def refused(self, kernel: Kernel, sizes: tuple[int, ...], way: Way, error: Refused) -> None:
        """Notes what a run has had to do without."""
        known = self._refused.setdefault(self._key(kernel, sizes), set())
        if way not in known:
            known.add(way)
            _report(kernel, sizes, way, str(error))

    def choice(self, kernel: Kernel, sizes: tuple[int, ...]) -> Choice | None:
        if len(self._target.code(kernel).candidates(sizes)) == 1:
            return None
        key = self._key(kernel, sizes)
        seconds, refused = self._findings.get(key, _Findings()).seconds, self._refused.get(key, ())
        winner, *others = [way for way in self._ranked(kernel, sizes) if way not in refused]
        if not others or not seconds.get(winner):
            return Choice(str(winner))
        return Choice(str(winner), str(others[0]), seconds[others[0]] / seconds[winner])

    def timings(self, kernel: Kernel, sizes: tuple[int, ...]) -> dict[str, float]:
        found = self._findings.get(self._key(kernel, sizes), _Findings())
        return {str(way): seconds for way, seconds in found.seconds.items()}

    def _ranked(self, kernel: Kernel, sizes: tuple[int, ...]) -> list[Way]:
        fixed = [Way(each.name) for each in self._target.code(kernel).candidates(sizes)]
        found = self._findings.get(self._key(kernel, sizes)) if self.is_on else None
        if found is None or not found.seconds:
            return [way for way in fixed if found is None or way not in found.dropped]
        seconds = found.seconds
        return sorted(seconds, key=lambda w: seconds[w] / (_WORTH_CHANGING if w == fixed[0] else 1))

    def _key(self, kernel: Kernel, sizes: tuple[int, ...]) -> str:
        """Sizes are of a class if they round up to one power of two, and have the same routes."""
        gpu, names = self._gpu, [each.name for each in self._target.code(kernel).candidates(sizes)]
        classes = [(size - 1).bit_length() if size > 0 else size - 1 for size in sizes]
        machine = gpu.name, gpu.multiprocessors, gpu.driver_version, gpu.libraries.compiler()[0]
        code = self._target.key, source_digest(Path(__file__).parent), kernel.digest
        return f"tuning {machine} {code} {classes} {names}"

    def _tune(
        self,
        key: str,
        kernel: Kernel,
        sizes: tuple[int, ...],
        operands: Sequence[Operand],
        scratch: int,
    ) -> None:
        code, start = self._target.code(kernel), time.perf_counter()
        calls = [call for each in code.candidates(sizes) for call in each.calls]
        if not calls:
            return
        try:
            units = {code.unit(call.function): 0 for call in calls if isinstance(call, KernelCall)}
            self._load.compile_ahead(list(units))
            exact = self._target.precision == "fp32"
            self._compare(
                key, kernel, sizes, Trial(self._session, kernel, operands, scratch, exact)
            )
        except MemoryError:
            _log.info("there is no room to tune kernel %s at %s", kernel.digest[:9], list(sizes))
        finally:
            self._session.allocator.trim()
            self._spent += time.perf_counter() - start

    def _compare(self, key: str, kernel: Kernel, sizes: tuple[int, ...], trial: Trial) -> None:
        code, found = self._target.code(kernel), self._findings[key]
        wanted = trial.results(bind(code, sizes, Way(PLAIN), trial.places, self._load))
        seconds: dict[Way, float] = {}
        for way in self._ways(code, sizes, trial):
            if way in found.dropped:
                continue
            try:
                calls = bind(code, sizes, way, trial.places, self._load)
                fault = way.route != PLAIN and trial.disagreement(trial.results(calls), wanted)
                if not fault:
                    seconds[way] = trial.seconds(calls, min(seconds.values(), default=math.inf))
                    continue
            except DeviceError as error:
                if way.route == PLAIN:
                    raise
                fault = str(error)
            found.dropped.add(way)
            _report(kernel, sizes, way, fault)
            # A kernel that crashed has broken the GPU for this process. The next is spared it.
            self._cache.put(key, found.encoded())
            self._session.queue.synchronize()
        found.seconds = seconds
        self._cache.put(key, found.encoded())

    def _ways(self, code: Code, sizes: tuple[int, ...], trial: Trial) -> Iterator[Way]:
        for name, calls in code.candidates(sizes):
            yield Way(name)
            if not all(isinstance(call, KernelCall) for call in calls):
                count = self._algorithms(code, sizes, Way(name), trial)
                yield from (Way(name, n) for n in range(1, min(count, _MOST_ALGORITHMS)))

    def _algorithms(self, code: Code, sizes: tuple[int, ...], way: Way, trial: Trial) -> int:
        def count(call: Call) -> int:
            assert isinstance(call.work, Gemm)
            return self._gpu.algorithms(call.work, call.addresses([0]))

        try:
            calls = bind(code, sizes, way, trial.places, self._load)
            return min(count(call) for call in calls if isinstance(call.work, Gemm))
        except DeviceError:  # The first of them has been reported.
            return 0


def _report(kernel: Kernel, sizes: tuple[int, ...], way: Way, reason: str) -> None:
    name = f"the {kernel.kind} kernel {kernel.digest[:9]} at the sizes {list(sizes)}"
    _log.warning('dropped the candidate "%s" for %s: %s', way, name, reason)
