"""`engine inspect`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import engine
from devices.kernel.kernels import stored_slots
from devices.segment import Launch, Ref
from engine.cli.options import Settings
from engine.cli.terminal import counted, escaped, progress, show, show_json, show_table, size_text
from engine.errors import ConfigError, UnsupportedError
from engine.graph.inputs import unknown_name
from engine.graph.ports import Port
from engine.graph.types import TensorType
from engine.lowering.segments import nbytes_of
from engine.tools.node_names import node_list, separated
from engine.vm.code import Code, PlacedSegment, Transfer
from engine.vm.disassemble import disassemble
from engine.vm.header import as_header
from engine.vm.metadata import as_text

_NO_CODE = "this model's ranks or axes depend on its inputs, so it has code only after a call"
_NAME_LENGTH = 9


def inspect_model(
    name: str, settings: Settings, form: str, kernel: str | None, arch: str | None
) -> None:
    with progress() as advance:
        executable = engine.compile(name, arch=arch, progress=advance, **settings.keywords())
    code = executable.code
    if kernel is not None or form == "bytecode":
        if code is None:
            raise UnsupportedError(_NO_CODE)
        if kernel is None:
            return show(disassemble(code))
        sources = _sources(executable, code, kernel)
        if form == "json":
            return show_json(sources)
        return show("\n\n".join(source["source"] for source in sources))
    if form == "c":
        return print(as_header(executable.metadata))
    report = _report(code) if code else {}
    if form == "json":
        return show_json(asdict(executable.metadata) | report)
    show(as_text(executable.metadata))
    if code is None:
        return show(f"\nThere is no more to show: {_NO_CODE}.")
    _show_report(report)


def _sources(executable: engine.Executable, code: Code, wanted: str) -> list[dict[str, str]]:
    launches = [
        (code.devices[s.device], each) for s in code.segments for each in s.segment.launches
    ]
    found = {
        (device, launch.kernel): None
        for device, launch in launches
        if wanted in (*launch.nodes, *separated(launch.nodes), launch.kernel.digest, _name(launch))
    }
    if not found:
        names = {
            name: None for _, each in launches for name in (_name(each), *separated(each.nodes))
        }
        ports = [Port(name, "kernel") for name in names]
        hint = unknown_name("kernel or node", wanted, ports).partition("; the ")[0]
        raise ConfigError(f"{hint}\nWithout --kernel, the fused graph lists them.")
    return [
        {
            "kernel": kernel.digest[:_NAME_LENGTH],
            "device": device,
            "source": executable.target(device).source(kernel),
        }
        for device, kernel in found
    ]


def _report(code: Code) -> dict[str, Any]:
    return {
        "placement": [_residents(code, device) for device in range(len(code.devices))],
        "transfers": [_transfer(code, transfer) for transfer in code.transfers],
        "segments": [
            {"device": code.devices[placed.device], "steps": list(_steps(code, placed))}
            for placed in code.segments
        ],
    }


def _residents(code: Code, device: int) -> dict[str, Any]:
    constants = [constant for constant in code.constants if constant.device == device]
    segments = [placed.segment for placed in code.segments if placed.device == device]
    return {
        "device": code.devices[device],
        "inputs": [p.name for f in code.functions for p in f.params if p.device == device],
        "constants": len(constants),
        "constant_bytes": sum(constant.array.nbytes for constant in constants),
        "launches": sum(len(segment.launches) for segment in segments),
        "kernels": len(code.kernels(device)),
    }


def _transfer(code: Code, transfer: Transfer) -> dict[str, Any]:
    """Its `bytes` are a number, a formula over the model's sizes, or None."""
    nbytes = nbytes_of(transfer.type) if isinstance(transfer.type, TensorType) else None
    return {
        "function": transfer.function,
        "name": transfer.name,
        "type": str(transfer.type),
        "bytes": nbytes if nbytes is None or isinstance(nbytes, int) else str(nbytes),
        "from": None if transfer.source is None else code.devices[transfer.source],
        "to": code.devices[transfer.target],
        "reason": transfer.reason,
    }


def _steps(code: Code, placed: PlacedSegment) -> Iterator[dict[str, Any]]:
    def name(ref: Ref) -> str:
        if ref.space == "constant":
            number = placed.constants[ref.index]
            return repr(label) if (label := code.constants[number].name) else f"constant{number}"
        if ref.space == "temp":
            return f"t{ref.index}"
        outputs_from = placed.segment.inputs
        return f"in{ref.index}" if ref.index < outputs_from else f"out{ref.index - outputs_from}"

    for step in placed.segment.steps:
        if not isinstance(step, Launch):
            yield {"kind": "jump", "to": step.target, "unless": step.unless and name(step.unless)}
            continue
        stored = stored_slots(step.kernel.body)
        yield {
            "kind": step.kernel.kind,
            "kernel": _name(step),
            "reads": [name(ref) for slot, ref in enumerate(step.buffers) if slot not in stored],
            "writes": [name(ref) for slot, ref in enumerate(step.buffers) if slot in stored],
            "nodes": step.nodes,
        }


def _show_report(report: dict[str, Any]) -> None:
    show("\nplacement")
    show_table(
        ("device", ">launches", ">kernels", ">constants", ">their size", "inputs"),
        [
            (
                *(each[key] for key in ("device", "launches", "kernels", "constants")),
                size_text(each["constant_bytes"]),
                ", ".join(each["inputs"]),
            )
            for each in report["placement"]
        ],
    )
    show(f"\n{counted(len(report['transfers']), 'transfer')} within a run")
    if report["transfers"]:
        keys = ("name", "type", "bytes", "from", "to", "reason")
        rows = [["?" if t[key] is None else t[key] for key in keys] for t in report["transfers"]]
        show_table(keys, rows)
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


def _name(launch: Launch) -> str:
    return launch.kernel.digest[:_NAME_LENGTH]
