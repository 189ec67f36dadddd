"""The names that modules used to have, which old pickles and old programs still ask for.

Python comes here only for a module that it has found nowhere else.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

#: For each former module, the modules that now have its contents.
_MODULES = {
    "devices.narrow": "devices.kernel.narrow",
    "devices.symbolic": "devices.kernel.symbolic",
    "engine.builder": "engine.frontends.builder",
    "engine.compiler": "engine.lowering.compiler",
    "engine.executable": "engine.runtime.opening",
    "engine.hub": "engine.files.hub",
    "engine.inputs": "engine.graph.ports engine.graph.inputs",
    "engine.ir.control": "engine.graph.control",
    "engine.ir.graph": "engine.graph.nodes engine.graph.site",
    "engine.ir.primitives": "engine.graph.primitives",
    "engine.ir.types": "engine.graph.types",
    "engine.ir.value": "engine.graph.value",
    "engine.model": "engine.runtime.model engine.loading",
    "engine.onnx": "engine.frontends.onnx",
    "engine.onnx.reference": "engine.frontends.onnx.reference",
    "engine.profiler": "engine.tools.profiler",
    "engine.profiler.profiler": "engine.tools.profiler.profiler",
    "engine.saving": "engine.storage",
    "engine.saving.container": "engine.storage.container",
    "engine.saving.files": "engine.files.held",
    "engine.saving.saved": "engine.frontends.saved",
    "engine.sources": "engine.frontends.sources",
    "engine.virtual_machine": "engine.runtime.virtual_machine",
    "engine.vm.values": "engine.values",
}
#: What was renamed as well.
_NAMES = {
    "engine.builder.Function": "ModuleFunction",
    "engine.saving.files._reopen": "HeldFile.from_plain",
    "engine.sources._decoded": "ModuleSource.decoded",
}


class _Finder:
    """Makes a former module an empty one that looks each name up in the present ones."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(home) for home in _MODULES[module.__name__].split()]

        def find(name: str) -> Any:
            first, _, inner = _NAMES.get(f"{module.__name__}.{name}", name).partition(".")
            for home in homes:
                if hasattr(home, first) and name != "__path__":
                    return getattr(getattr(home, first), inner) if inner else getattr(home, first)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        text = f"import runpy; runpy.run_module({_MODULES[name]!r}, run_name='__main__')"
        return compile(text, name, "exec")


def install() -> None:
    sys.meta_path.append(_Finder())
