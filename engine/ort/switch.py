"""Makes `import onnxruntime` give this package, for libraries that cannot be edited."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.errors import ConfigError
from engine.ort import errors, options
from engine.ort.process import VERSION

_NAME = "onnxruntime"
_STATE = "capi.onnxruntime_pybind11_state"
#: These have all of our names. Any other module is the installed package's, if there is one.
_OURS = ("", "capi", "capi._pybind_state", _STATE, "capi.onnxruntime_inference_collection")
#: What stands in for tools that are not installed, with the module that has its names.
_FALLBACKS = {"transformers": None, "transformers.io_binding_helper": "engine.ort.type_helper"}
_PACKAGES = ("", "capi", "transformers")
#: What only the tools use of the native library. They need no session.
_TOOLS_USE = ("quantize_", "pack_", "get_all_op", "get_shape_inference", "schemadef", "opkernel")


def turn_on() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get(_NAME) not in (None, sys.modules[str(__package__)]):
        raise ConfigError(
            "it is too late for engine.ort.install(): onnxruntime is already imported, and what "
            "imported it would go on using it. Call install() before other imports, or start the "
            "program with python -m engine.ort"
        )
    sys.modules.pop(_NAME, None)
    sys.meta_path.insert(0, _Finder(importlib.util.find_spec(_NAME)))
    options.Switch.is_installed = True
    _reach_spawned_processes()


class _Finder(metadata.DistributionFinder):
    """`real` is the installed package, whose tools stay in reach."""

    def __init__(self, real: ModuleSpec | None) -> None:
        is_there = real is not None and real.origin is not None
        self._folder = Path(str(real and real.origin)).parent if is_there else None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != _NAME or inner not in (*_OURS, *(() if self._folder else _FALLBACKS)):
            return None
        folder = self._folder or Path(__file__).parent
        spec = ModuleSpec(name, self, origin=str(folder / "__init__.py"))  # type: ignore[arg-type]
        spec.has_location = True
        if inner in _PACKAGES:
            spec.submodule_search_locations = [str(folder / inner)] if self._folder else []
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        inner = module.__name__.partition(".")[2]
        if inner in _FALLBACKS:
            modules = [importlib.import_module(source) for source in [_FALLBACKS[inner]] if source]
        else:
            modules = [sys.modules[str(__package__)], *[errors] * bool(inner)]
        for source in modules:
            vars(module).update({name: getattr(source, name) for name in source.__all__})
        vars(module)["__getattr__"] = lambda name: self._missing(module.__name__, name)
        if not inner:
            vars(module)["__version__"] = _version()
            for name in _OURS[1:]:
                importlib.import_module(f"{_NAME}.{name}")

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if self._folder is None and (wanted is None or wanted.lower() == _NAME):
            yield _Distribution()

    def _missing(self, module: str, name: str) -> Any:
        if self._folder is not None and module != _NAME and name.startswith(_TOOLS_USE):
            return getattr(_native(self._folder), name)
        raise AttributeError(f"module {module!r}, which is Tensor Engine's, has no {name!r}")


class _Distribution(metadata.Distribution):
    """For those who ask whether onnxruntime is installed, where it is not."""

    def read_text(self, filename: str) -> str | None:
        about = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n"
        return {"METADATA": about, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Reinstall:
    """Unpickling it installs the switch."""

    def __reduce__(self) -> tuple[Any, ...]:
        return turn_on, ()


def _reach_spawned_processes() -> None:
    """`multiprocessing` has a new process unpickle this data before it imports anything."""
    original = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: original(name) | {__name__: _Reinstall()}


def _version() -> str:
    try:
        return metadata.version(_NAME)
    except metadata.PackageNotFoundError:  # It has other names too, such as onnxruntime-gpu.
        return next(
            map(metadata.version, metadata.packages_distributions().get(_NAME, ())), VERSION
        )


@cache
def _native(folder: Path) -> ModuleType:
    """The installed library, under a name that leaves ours in place."""
    spec = PathFinder.find_spec(f"_{_NAME}.{_STATE}", [str(folder / "capi")])
    if spec is None or spec.loader is None:
        raise ImportError(f"{folder} has no native library")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
