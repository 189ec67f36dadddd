"""Calls functions in a subprocess, which isolates one that crashes, hangs or breaks a GPU."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, TypeVar

from devices.system.processes import cause_of_exit
from engine.errors import EngineError

T = TypeVar("T")

_SECONDS_TO_EXIT = 5


class Failure(EngineError):
    """A call in a worker raised, killed the process or took too long.

    `place` is the file and line that raised, and `trace` the whole traceback.
    """

    def __init__(self, text: str, place: str = "", trace: str = "") -> None:
        super().__init__(text)
        self.place, self.trace = place, trace


class Worker:
    """One process serves the calls until one fails. Each new process first calls `setup`."""

    def __init__(self, setup: Callable[[], object] | None = None) -> None:
        self._setup = setup
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: Any, seconds: float) -> T:
        self.start(function, *arguments)
        result: T = self.result(seconds)
        return result

    def start(self, function: Callable[..., object], *arguments: Any) -> None:
        """The first half of `call`."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._setup))
            process.start()
            theirs.close()
            self._running = process, ours
        try:
            self._running[1].send((function, arguments))
        except ConnectionError:
            return  # `result` finds out why.

    def result(self, seconds: float) -> Any:
        assert self._running is not None
        process, pipe = self._running
        try:
            if pipe.poll(max(seconds, 0)):
                succeeded, answer = pipe.recv()
                if succeeded:
                    return answer
            else:
                answer = (f"it had not finished after {max(seconds, 0):.0f} s",)
        except (EOFError, ConnectionError):
            process.join(_SECONDS_TO_EXIT)
            answer = (f"the process died ({cause_of_exit(process.exitcode or 0)})",)
        self.stop()
        raise Failure(*answer)

    def stop(self) -> None:
        if self._running is not None:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(_SECONDS_TO_EXIT)
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _serve(pipe: Connection, setup: Callable[[], object] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and stops this process.
    if setup is not None:
        setup()
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, function(*arguments)))
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
            pipe.send((False, (str(error).strip(), place, traceback.format_exc())))
