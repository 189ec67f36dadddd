"""Runs unchanged libraries on ONNX Runtime and through the switch, and compares their results.

Each run has a process of its own, in turns. A time is the best of a job's later passes, in the best
round.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

Job = Callable[[], object]
_SENTENCES = [f"Parcel {n} left the depot {'very ' * n}late on Tuesday." for n in range(24)]
_MINILM = "Xenova/all-MiniLM-L6-v2"
_TOLERANCE, _PASSES, _ROUNDS = 5e-3, 5, 3


def rapidocr() -> Job:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    reader, page = RapidOCR(), Image.new("RGB", (900, 400), "white")
    for n, line in enumerate(_SENTENCES[:5]):
        ImageDraw.Draw(page).text((30, 30 + 70 * n), line, "black", ImageFont.load_default(28))
    return lambda: list(reader(np.array(page)).txts)


def magika() -> Job:
    from magika import Magika

    model = Magika()
    files = [path.read_bytes() for path in sorted(Path(np.__file__).parent.glob("*.p*"))[:12]]
    return lambda: [str(model.identify_bytes(data).output.label) for data in files]


def silero_vad() -> Job:
    import torch
    from silero_vad import load_silero_vad

    t = np.arange(16000 * 20) / 16000
    voice = sum(np.sin(2 * np.pi * 120 * k * (t + 0.02 * np.sin(5 * t))) / k for k in range(1, 20))
    model, hum = load_silero_vad(onnx=True), torch.tensor(0.2 * voice * (np.sin(9 * t) > 0)).float()
    return lambda: model.audio_forward(hum, 16000).numpy()


def piper_tts() -> Job:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")]
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.hstack([c.audio_float_array for c in voice.synthesize(_SENTENCES[2], steady)])


def fastembed() -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(_MINILM, PoolingType.MEAN, True, ModelSource(hf=_MINILM), 384)
    model = TextEmbedding(_MINILM)
    return lambda: np.stack(list(model.embed(_SENTENCES, batch_size=8)))


def sentence_transformers() -> Job:
    """It goes through Optimum."""
    from sentence_transformers import SentenceTransformer

    file = {"file_name": "onnx/model.onnx"}
    model = SentenceTransformer(_MINILM, backend="onnx", model_kwargs=file)
    return lambda: model.encode(_SENTENCES, batch_size=8)


_CLIENTS = {
    client.__name__.replace("_", "-"): client
    for client in (rapidocr, magika, silero_vad, piper_tts, fastembed, sentence_transformers)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.clients", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(_CLIENTS))
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - _CLIENTS.keys():
        parser.error(f"there is no client {min(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if arguments.report:
        job = _CLIENTS[arguments.names[0]]()
        result, seconds = job(), min(timeit.repeat(job, number=1, repeat=_PASSES))
        is_ours = "Tensor Engine" in sys.modules["onnxruntime"].get_build_info()
        arguments.report.write_bytes(pickle.dumps((result, seconds, is_ours)))
        return 0
    failures = 0
    for name in arguments.names or _CLIENTS:
        try:
            verdict = _compare(name)
        except RuntimeError as error:
            verdict, failures = f"FAILED: {error}", failures + 1
        print(f"{name:22}{version(name):8}{verdict}", flush=True)
    return int(failures > 0)


def _compare(name: str) -> str:
    rounds = []
    for _ in range(_ROUNDS):
        (wanted, theirs), (got, ours) = (_run(name, is_ours) for is_ours in (False, True))
        if not _is_same(got, wanted):
            raise RuntimeError("the results differ")
        rounds.append((theirs, ours))
    theirs, ours = map(min, zip(*rounds))
    return f"the same, {theirs / ours:.2f} times as fast"


def _is_same(got: object, wanted: object) -> bool:
    if isinstance(wanted, np.ndarray):
        most = _TOLERANCE * np.linalg.norm(wanted)
        return np.shape(got) == wanted.shape and np.linalg.norm(got - wanted) <= most
    return bool(wanted) and got == wanted


def _run(name: str, on_engine: bool) -> tuple[object, float]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        words = [*["-m", "engine.ort"] * on_engine, "-m", "bench.clients", "--report", str(report)]
        done = subprocess.run([sys.executable, *words, name], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError((done.stderr.strip() or "its process died").splitlines()[-1])
        result, seconds, is_ours = pickle.loads(report.read_bytes())
    if is_ours != on_engine:
        raise RuntimeError("the library ran on the other runtime")
    return result, seconds


if __name__ == "__main__":
    sys.exit(main())
