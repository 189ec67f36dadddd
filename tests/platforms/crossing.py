"""Run on each platform in turn, with one folder: python -m tests.platforms.crossing FOLDER

It runs a model through the cache there and saves it, and then runs what the others have saved.
"""

import sys
from pathlib import Path

import engine
from devices.cpu.machine import host
from tests.engine.samples import assert_close, tokens, transformer, transformer_answer


def check(origin, folder):
    model, feed = engine.load(origin, device="cpu", cache_dir=folder / "cache"), tokens(2, 9)
    assert_close(model(feed)["y"], transformer_answer(feed))
    return model


def main(folder):
    check(transformer(), folder).executable.save(folder / f"{host().triple}.engine")
    for path in sorted(folder.glob("*.engine")):
        check(path, folder)
        print(f"{host().triple} ran {path.name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
