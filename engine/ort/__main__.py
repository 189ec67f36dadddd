"""usage: python -m engine.ort (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]

Runs a Python program, in which `import onnxruntime` gives Tensor Engine."""

import importlib.util
import os
import runpy
import sys
from types import ModuleType

from engine.ort import install


def main(words: list[str]) -> None:
    match words:
        case ["-h" | "--help"]:
            print(__doc__)
        case ["-m", module, *arguments]:
            _prepare([module, *arguments])
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                sys.exit(f"error: there is no module {module!r}")
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *arguments]:
            _prepare(["-c", *arguments])
            program = sys.modules["__main__"] = ModuleType("__main__")
            exec(code, vars(program))
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                sys.exit(f"error: there is no file {script}")
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            _prepare(words)
            runpy.run_path(script, run_name="__main__")
        case _:
            print(__doc__, file=sys.stderr)
            sys.exit(2)


def _prepare(arguments: list[str]) -> None:
    install()
    sys.argv[:] = arguments


if __name__ == "__main__":
    main(sys.argv[1:])
