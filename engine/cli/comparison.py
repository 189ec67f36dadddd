"""`engine compare`: checks the outputs, and if they are wrong bisects the model for the cause."""

import math
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import engine
from devices import get_device
from engine.cli.loading import feeding, load, opened, type_text
from engine.cli.options import Inputs, Settings
from engine.cli.terminal import progress, show, show_json, show_table
from engine.config import Config, resolve
from engine.errors import ConfigError
from engine.frontends.onnx.validate import site_of
from engine.tools.comparison.cuts import Cuts
from engine.tools.comparison.differences import count_nans, difference
from engine.tools.peer import onnx_file, open_onnxruntime


@dataclass(frozen=True)
class Finding:
    name: str
    type: str
    reference_type: str
    difference: float
    nans: int


def compare_model(
    name: str, given: Inputs, settings: Settings, against: str, tolerance: float, as_json: bool
) -> bool:
    """Returns whether all is well."""
    if math.isnan(tolerance):
        raise ConfigError("--tolerance must be a number")
    executable = opened(name, settings.keywords())
    reference = _reference(executable.config, against.strip().lower())
    with feeding(executable, given) as feed:
        model = load(executable)
        with progress("Running"):
            got = model.run(feed)
            if reference is None:
                wanted = open_onnxruntime(onnx_file(name), model.config.threads)(feed)
            else:
                wanted = engine.load(model.executable, config=reference).run(feed)
    outputs = _findings([port.name for port in model.outputs], got, wanted)
    diverges = any(each.difference > tolerance for each in outputs)

    def is_bad(finding: Finding) -> bool:
        return finding.difference > tolerance if diverges else finding.nans > 0

    is_well = not any(map(is_bad, outputs))
    culprit = None if is_well else _first_bad_node(model, reference, feed, is_bad)
    verdict = "agrees" if is_well else "diverges" if diverges else "nan"
    if as_json:
        report = {"device": model.device, "against": against, "tolerance": tolerance}
        found = {"verdict": verdict, "outputs": list(map(asdict, outputs)), "first_node": culprit}
        show_json(report | found)
        return is_well
    _show(list(map(asdict, outputs)), "output")
    if is_well:
        show(f"\n{model.device} agrees with {against}, within {tolerance:g}.")
        return True
    fault = f"differs from {against} by more than {tolerance:g}" if diverges else "gives NaN"
    show(f"\n{model.device} {fault}{'' if diverges else f', as {against} does'}.")
    if culprit is None:
        show("No one node of an ONNX graph can be blamed.")
    else:
        show(f'It starts at node "{culprit["name"]}" ({culprit["operator"]}):\n')
        _show(culprit["values"], "value")
    return False


def _reference(config: Config, against: str) -> Config | None:
    """The settings to compare against, or None for ONNX Runtime."""
    if against == "onnxruntime":
        return None
    if against == "interpreter":
        return resolve(config, executor="interpreter")
    reference = resolve(config, device=against, placement={}, precision="fp32")
    get_device(reference.device)
    return reference


def _findings(names: Sequence[str], got: Sequence[Any], wanted: Sequence[Any]) -> list[Finding]:
    return [
        Finding(name, type_text(a), type_text(b), difference(a, b), count_nans(a))
        for name, a, b in zip(names, got, wanted, strict=True)
    ]


def _first_bad_node(
    model: engine.Model,
    reference: Config | None,
    feed: dict[str, Any],
    is_bad: Callable[[Finding], bool],
) -> dict[str, Any] | None:
    """A node before which all the values that are still needed are good, and after it not."""
    with model.executable.compiling():
        portable = model.executable.source.portable()
    if not isinstance(portable.graph, bytes):
        return None
    cuts = Cuts(portable)

    def run(count: int, config: Config | None) -> list[Any]:
        if config is not None:
            source = cuts.source(count, keep_names=bool(config.placement))
            return engine.Model(engine.Executable(source, config)).run(feed)
        with tempfile.TemporaryDirectory() as folder:
            return open_onnxruntime(str(cuts.save(count, Path(folder))), model.config.threads)(feed)

    @cache
    def bad_values(count: int) -> list[Finding]:
        advance(bad_values.cache_info().currsize, len(cuts.nodes).bit_length())
        if not (names := cuts.live(count)):
            return []
        findings = _findings(names, run(count, model.config), run(count, reference))
        return list(filter(is_bad, findings))

    with progress("Looking for the first bad node") as advance:
        positions = range(len(cuts.nodes))
        position = bisect_left(positions, True, key=lambda n: bool(bad_values(n + 1)))
        if position == len(cuts.nodes):
            return None
        site, values = site_of(cuts.nodes[position]), bad_values(position + 1)
    return {"name": site.name, "operator": site.kind, "values": list(map(asdict, values))}


def _show(findings: list[dict[str, Any]], heading: str) -> None:
    rows = []
    for each in findings:
        is_alike = each["type"] == each["reference_type"]
        kind = each["type"] if is_alike else f"{each['type']}, not {each['reference_type']}"
        rows.append((each["name"], kind, f"{each['difference']:.2g}", each["nans"]))
    show_table((heading, "type", ">difference", ">NaNs"), rows)
