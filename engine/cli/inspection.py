"""`engine inspect`."""

import textwrap
from dataclasses import asdict
from typing import Any

import engine
from engine.cli.options import Settings
from engine.cli.terminal import counted, escaped, progress, show, show_json, show_table, size_text
from engine.errors import UnsupportedError
from engine.graph.ports import grouped
from engine.tools.inspection import contents_of, kernel_sources, memory_of, report_of
from engine.tools.node_names import node_list
from engine.vm.analysis.disassemble import disassemble
from engine.vm.analysis.memory_estimate import KINDS
from engine.vm.c_header import as_header
from engine.vm.metadata import ports_text, storage_text

_WIDTH = 100
_NO_CODE = "this model's ranks or axes depend on its inputs, so it has code only after a call"


def inspect_model(
    name: str, settings: Settings, output_format: str, kernel: str | None, arch: str | None
) -> None:
    with progress() as advance:
        executable = engine.compile(name, arch=arch, progress=advance, **settings.keywords())
    code = executable.code
    if kernel is not None or output_format == "bytecode":
        if code is None:
            raise UnsupportedError(_NO_CODE)
        if kernel is None:
            return show(disassemble(code))
        sources = kernel_sources(executable, code, kernel)
        if output_format == "json":
            return show_json(sources)
        return show("\n\n".join(source["source"] for source in sources))
    if output_format == "c":
        return print(as_header(executable.metadata))
    contents = contents_of(executable)
    report = report_of(code) | memory_of(executable, code) if code else {}
    if output_format == "json":
        return show_json(asdict(executable.metadata) | contents | report)
    show(ports_text(executable.metadata))
    _show_contents(contents)
    if code is None:
        return show(f"\nThere is no more to show: {_NO_CODE}.")
    _show_report(report)
    show(f"\n{storage_text(executable.metadata)}")


def _show_contents(contents: dict[str, Any]) -> None:
    weights, operators = contents["weights"], contents["operators"]
    kinds = ", ".join(f"{each['elements']:,} {dtype}" for dtype, each in weights.items())
    total = size_text(sum(each["bytes"] for each in weights.values()))
    show(f"weights: {total}" + f" ({kinds})" * bool(kinds))
    listed = ", ".join(f"{escaped(kind)}×{count}" for kind, count in operators.items())
    text = f"operators: {counted(sum(operators.values()), 'node')}; {listed}"
    show(textwrap.fill(text, _WIDTH, subsequent_indent="  "))


def _show_report(report: dict[str, Any]) -> None:
    show("\nplacement")
    show_table(
        ("device", ">launches", ">kernels", ">constants", ">their size", "inputs"),
        [
            (
                *(each[key] for key in ("device", "launches", "kernels", "constants")),
                size_text(each["constant_bytes"]),
                ", ".join(name for name, _ in grouped((name, "") for name in each["inputs"])),
            )
            for each in report["placement"]
        ],
    )
    _show_memory(report)
    show(f"\n{counted(len(report['transfers']), 'transfer')} within a run")
    if report["transfers"]:
        keys = ("name", "type", "bytes", "from", "to", "reason")
        rows = [["?" if t[key] is None else t[key] for key in keys] for t in report["transfers"]]
        show_table(keys, rows)
    if report["sent"]:
        show(f"\n{counted(len(report['sent']), 'weight')} sent from the host in each run")
        rows = [[each["name"], size_text(each["bytes"]), each["to"]] for each in report["sent"]]
        show_table(("name", ">size", "to"), rows)
    for number, segment in enumerate(report["segments"]):
        show(f"\nfused graph, segment {number} on {segment['device']}")
        for position, step in enumerate(segment["steps"]):
            if step["kind"] == "jump":
                unless = f" unless {step['unless']}" if step["unless"] else ""
                show(f"{position:5}  jump to {step['to']}{unless}")
                continue
            call = f"{step['kind']} {step['kernel']}({', '.join(step['reads'])})"
            show(f"{position:5}  {', '.join(step['writes'])} = {call}")
            if step["nodes"]:
                show(f"{'':9}{escaped(node_list(step['nodes']))}")


def _show_memory(report: dict[str, Any]) -> None:
    show(f"\nmemory, for {escaped(report['planned_for'])}")
    rows = []
    for each in report["memory"]:
        budget = each["budget"]
        sizes = (size_text(each[kind]) for kind in (*KINDS, "peak"))
        verdict = "does not fit" if budget is not None and each["peak"] > budget else ""
        rows.append((each["device"], *sizes, "?" if budget is None else size_text(budget), verdict))
    show_table(("device", *(f">{kind}" for kind in (*KINDS, "peak", "budget")), ""), rows)
    if report["overflowed"]:
        show("\noverflowed")
        show_table(
            ("weights on", "run on", ">size", "nodes"),
            [
                (o["weights_on"], o["run_on"], size_text(o["bytes"]), node_list(o["nodes"], 3))
                for o in report["overflowed"]
            ],
        )
