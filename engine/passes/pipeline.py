"""The order of the passes. They come after placement, and keep each node on its device."""

from collections.abc import Sequence
from functools import partial

from devices.device import Target
from engine.graph.nodes import Module
from engine.passes.attention import expand_softmax, find_attention
from engine.passes.byte_products import use_byte_products
from engine.passes.editing import each_block, each_function
from engine.passes.fusion import Fuser
from engine.passes.hoist_checks import hoist_checks
from engine.passes.merge_matmuls import merge_matmuls
from engine.passes.prune import remove_dead, share_repeats
from engine.passes.schedule import group_by_device
from engine.passes.split_folds import split_folds

PASSES = (
    each_function(remove_dead),
    each_function(hoist_checks),
    each_function(share_repeats),
    each_block(find_attention),
    each_block(expand_softmax),
    each_block(merge_matmuls),
    each_block(split_folds),
    each_function(remove_dead),
    each_block(group_by_device),
)


def simplify(module: Module) -> Module:
    for run in PASSES:
        module = run(module)
    return module


def fuse(module: Module, targets: Sequence[Target]) -> Module:
    """Replaces computing nodes by launches for the target of each node's device."""
    if any(target.byte_products for target in targets):
        module = each_block(partial(use_byte_products, targets=targets))(module)
        module = each_function(remove_dead)(module)
    return each_function(Fuser(targets).block)(module)
