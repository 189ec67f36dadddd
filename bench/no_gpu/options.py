"""The arguments that both scripts take."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.models import zoo
from engine.tools.trial import in_new_process


class Target(NamedTuple):
    name: str
    precision: str
    cases: list[Path]

    @property
    def path(self) -> Path:
        return self.cases[0].with_name("model.onnx")


def parse(
    parser: argparse.ArgumentParser, default: list[str]
) -> tuple[argparse.Namespace, list[Target]]:
    """Builds the models that the zoo lacks."""
    parser.add_argument("targets", nargs="*", default=default, metavar="MODEL[/CASE][:PRECISION]")
    parser.add_argument("--zoo", type=Path, default=zoo.FOLDER, help="where the models are kept")
    arguments, targets = parser.parse_intermixed_args(), []
    os.environ.setdefault("ENGINE_CACHE_DIR", f"{tempfile.gettempdir()}/tensor-engine-no-gpu")
    for text in arguments.targets:
        model, _, precision = text.partition(":")
        name, _, case = model.partition("/")
        if name not in zoo.MODELS:
            parser.error(f"there is no model {name!r}; choose from {', '.join(zoo.MODELS)}")
        try:
            built = in_new_process(zoo.cases_of, name, arguments.zoo)
        except ImportError as error:
            parser.error(f'{name} was not built: {error}; pip install ".[bench,export]"')
        if not (cases := [path for path in built if case in ("", path.stem)]):
            parser.error(f"{name} has no case {case!r}")
        targets.append(Target(name, precision or "fp32", cases))
    return arguments, targets
