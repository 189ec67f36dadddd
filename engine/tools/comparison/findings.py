"""Compares outputs with a reference's, and bisects a model for the first node that diverges."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from devices import get_device
from devices.device import Progress
from engine.config import Config, resolve
from engine.graph.guards import Samples
from engine.runtime.compilation.executable import Executable
from engine.runtime.model import Model
from engine.tools.comparison.cuts import Cuts, LayerCuts
from engine.tools.comparison.differences import count_nans, difference, type_text
from engine.tools.peer import open_onnxruntime

_PRODUCTS = ("MatMul", "Gemm", "Conv")


@dataclass(frozen=True)
class Finding:
    name: str
    type: str
    reference_type: str
    difference: float
    nans: int


def reference_config(config: Config, against: str) -> Config | None:
    """The settings to compare against, or None for ONNX Runtime."""
    if against == "onnxruntime":
        return None
    if against == "interpreter":
        return resolve(config, executor="interpreter")
    reference = resolve(config, device=against, placement={}, precision="fp32", weights="stored")
    get_device(reference.device)
    return reference


def findings_of(names: Sequence[str], got: Sequence[Any], wanted: Sequence[Any]) -> list[Finding]:
    return [
        Finding(name, type_text(a), type_text(b), difference(a, b), count_nans(a))
        for name, a, b in zip(names, got, wanted, strict=True)
    ]


def first_bad_node(
    model: Model,
    reference: Config | None,
    feed: dict[str, Any],
    is_bad: Callable[[Finding], bool],
    advance: Progress,
) -> dict[str, Any] | None:
    """A node before which all the values that are still needed are good, and after it not."""
    if (cuts := _cuts_of(model, None)) is None:
        return None
    own = {config: _cuts_of(model, config) or cuts for config in (model.config, reference)}

    def run(count: int, config: Config | None) -> list[Any]:
        if config is not None:
            source = own[config].source(count, keep_names=bool(config.placement))
            return Model(Executable(source, config)).run(feed)
        assert isinstance(cuts, Cuts)  # ONNX Runtime has run the whole model.
        with tempfile.TemporaryDirectory() as folder:
            return open_onnxruntime(str(cuts.save(count, Path(folder))), model.config.threads)(feed)

    @cache
    def bad_values(count: int) -> list[Finding]:
        advance(bad_values.cache_info().currsize, len(cuts.sites).bit_length())
        if not (names := cuts.live(count)):
            return []
        findings = findings_of(names, run(count, model.config), run(count, reference))
        return list(filter(is_bad, findings))

    positions = range(len(cuts.sites))
    position = bisect_left(positions, True, key=lambda n: bool(bad_values(n + 1)))
    if position == len(cuts.sites):
        return None
    site, values = cuts.sites[position], bad_values(position + 1)
    return {"name": site.name, "operator": site.kind, "values": list(map(asdict, values))}


def layer_findings(model: Model, reference: Config | None, feed: dict[str, Any]) -> list[Finding]:
    """How far each product's result is from the reference's, with all the rounding before it.

    With no reference, it is the model with its weights as stored, in full precision.
    """
    cuts = _cuts_of(model, None)
    sites = enumerate(cuts.sites if cuts else ())
    names = {n: site.name for n, site in sites if site.kind.endswith(_PRODUCTS)}
    if cuts is None or not names:
        return []
    exact = reference or resolve(model.config, precision="fp32", weights="stored")
    got, wanted = (
        Model(Executable((_cuts_of(model, config) or cuts).showing([*names]), config)).run(feed)
        for config in (model.config, exact)
    )
    return findings_of(list(names.values()), got, wanted)


def _cuts_of(model: Model, config: Config | None) -> Cuts | LayerCuts | None:
    """A checkpoint is quantised before it is traced, so there the cuts depend on the settings."""
    compiler = model.executable.compiler
    with compiler.reading() as source:
        if source.is_checkpoint:
            is_stored = config is None or config.weights == "stored" or config.executor != "vm"
            return LayerCuts((source if is_stored else compiler.quantised()).trace(Samples()))
        portable = source.portable()
    return Cuts(portable) if isinstance(portable.graph, bytes) else None
