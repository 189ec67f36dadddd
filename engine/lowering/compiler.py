"""Compiles a module to code for the VM: place, simplify, fuse, lower."""

from collections.abc import Collection, Sequence

from devices.device import Target
from devices.registry import get_backend, get_device
from engine.config import HOST, Config
from engine.graph.nodes import Module
from engine.graph.partition import Partition
from engine.lowering.lower import lower
from engine.passes.pipeline import fuse, simplify
from engine.passes.place import place
from engine.vm.code import Code

__all__ = ["compile_module", "targets_for"]


def compile_module(
    module: Module,
    config: Config,
    *,
    arch: str | None = None,
    split: bool = False,
    donated: Collection[str] = (),
    partition: Partition | None = None,
) -> Code:
    """With `arch`, the devices need not be present. With `split`, each kernel runs by itself.

    The first function may write in place to the parameters that are `donated`, and give them back.
    """
    placed, placement = place(module, config, partition)
    targets = targets_for(placement.devices, config.precision, arch)
    return lower(
        fuse(simplify(placed, config.weights), targets),
        placement,
        targets,
        split or not config.plan_memory,
        donated,
    )


def targets_for(
    device_names: Sequence[str], precision: str, arch: str | None = None
) -> list[Target]:
    """`arch` is that of the devices other than the host, or the host's if it is alone."""
    return [
        get_device(name).target(precision)
        if arch is None or (name == HOST and len(device_names) > 1)
        else get_backend(name.partition(":")[0]).target(arch, precision)
        for name in device_names
    ]
