"""One lap of each runtime: a prompt of random tokens, and then greedy decoding."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import engine
from bench.models.cases import GGUF
from engine.tools.trial import peak_resident

_STEPS = 64
#: The first token belongs to reading the prompt.
_GREEDY = {"max_new_tokens": _STEPS + 1, "temperature": 0, "stop_tokens": ()}
#: Random weights repeat themselves, so drafts would flatter the engine.
_GREEDY["prompt_lookup_num_tokens"] = 0


class Absent(Exception):
    """A peer cannot take part."""


@dataclass(frozen=True)
class Lap:
    """The rates are tokens a second."""

    reading: float
    decoding: float
    peak_resident: int | None


def engine_lap(folder: Path, length: int, threads: int) -> Lap:
    return generator_lap(engine.Generator(folder, device="cpu", threads=threads), length, 0)


def generator_lap(generator: engine.Generator, length: int, number: int) -> Lap:
    """Laps of one generator have different numbers, so that none finds its prompt in the cache."""
    return _lap(lambda ids: generator.tokens([ids[0] + number, *ids[1:]], **_GREEDY), length)


def genai_lap(folder: Path, length: int, threads: int) -> Lap:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if not (folder / "genai_config.json").is_file():
        raise Absent(f"{folder} has no genai_config.json")
    try:
        import onnxruntime_genai as genai
    except ImportError:
        raise Absent("onnxruntime-genai is not installed") from None
    config = genai.Config(str(folder))
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder}}))
    model = genai.Model(config)

    def tokens(prompt: list[int]) -> Iterator[int]:
        settings, total = genai.GeneratorParams(model), len(prompt) + _STEPS + 2
        settings.set_search_options(max_length=total, min_length=total, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(_STEPS + 1):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return _lap(tokens, length)


def llama_lap(folder: Path, length: int, threads: int) -> Lap:
    if not shutil.which("llama-bench"):
        raise Absent("llama-bench is not on PATH")
    if not (folder / GGUF).is_file():
        raise Absent(f"{folder} has no {GGUF}")

    def rate(*case: object) -> float:
        """With its flash attention and without, since either can be the faster on a CPU."""
        words = ["-m", folder / GGUF, "-t", threads, "-r", 1, "-fa", "0,1", "-o", "json", *case]
        done = subprocess.run(["llama-bench", *map(str, words)], capture_output=True, text=True)
        if done.returncode:
            raise Absent(f"llama-bench failed: {done.stderr.strip()[-200:]}")
        return max(run["avg_ts"] for run in json.loads(done.stdout))

    return Lap(rate("-p", length, "-n", 0), rate("-p", 0, "-n", _STEPS, "-d", length), None)


RUNTIMES = {"engine": engine_lap, "GenAI": genai_lap, "llama.cpp": llama_lap}


def batch_rates(folder: Path, threads: int) -> tuple[float, float]:
    """The engine's decoding rates for one prompt, and for eight of different lengths together."""
    generator = engine.Generator(folder, device="cpu", threads=threads)
    prompts = [_prompt(length) for length in range(16, 48, 4)]

    def rate(count: int) -> float:
        stamps = _stamps(generator.batch(prompts[:count], **_GREEDY))
        return count * _STEPS / (stamps[-1] - stamps[count])

    rate(2)
    return rate(1), rate(8)


def _lap(tokens: Callable[[list[int]], Iterable[int]], length: int) -> Lap:
    # The warm-up's prompt starts with a token of its own, so nothing of it can be reused.
    list(zip(range(4), tokens([0, *_prompt(39)])))
    stamps = _stamps(tokens(_prompt(length)))
    if len(stamps) != _STEPS + 2:
        raise RuntimeError(f"{len(stamps) - 1} tokens came, of {_STEPS + 1}")
    return Lap(length / (stamps[1] - stamps[0]), _STEPS / (stamps[-1] - stamps[1]), peak_resident())


def _prompt(length: int) -> list[int]:
    """Of ids that any vocabulary has."""
    return np.random.default_rng(length).integers(10, 256, length).tolist()


def _stamps(items: Iterable[object]) -> list[float]:
    return [time.perf_counter(), *(time.perf_counter() for _ in items)]
