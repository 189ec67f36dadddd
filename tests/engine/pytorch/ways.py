"""The two ways in from PyTorch, and the comparison with eager mode."""

import torch
from torch import nn

import engine


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


class Module(nn.Module):
    """`function` gets the module and the input."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def loaded(module, *example, **settings):
    module = module if isinstance(module, nn.Module) else Function(module)
    return engine.load(module, example_inputs=example, device="cpu", **settings)


def compiled(module, *_, **settings):
    options = {"device": "cpu", **settings}
    return torch.compile(module, backend="tensor_engine", dynamic=True, options=options)


def check(model, module, *inputs):
    torch.testing.assert_close(
        model(*inputs), module(*inputs), atol=1e-4, rtol=1e-4, equal_nan=True
    )
