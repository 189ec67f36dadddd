"""The models, built from their configurations with seeded random weights, and PyTorch's calls."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

Feed = dict[str, torch.Tensor]


class Case(torch.nn.Module):
    """A model with tensors for inputs and outputs. `small` shrinks it for the emulator."""

    def __init__(self, name: str, small: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.name, self.length, self.side = name, 8 if small else 128, 32 if small else 224
        self.decodes = name == "gpt2-step"
        #: A decoder is timed over a fixed number of calls, so every runtime sees the same lengths.
        self.steps = self.length // 2 if self.decodes else None
        self.model = _build(name, small)
        self.eval().requires_grad_(False)
        # A compiler could drop biases that are all zero, which no trained model has.
        for weight in self.parameters():
            if weight.ndim == 1:
                weight += 0.02 * torch.randn_like(weight)

    def feed(self, batch: int) -> Feed:
        torch.manual_seed(batch)
        config = self.model.config
        if self.name in ("resnet50", "vit"):
            return {"pixel_values": torch.randn(batch, 3, self.side, self.side)}
        tokens = torch.randint(config.vocab_size, (batch, self.length))
        if self.name == "minilm":
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        shape = (batch, config.n_head, self.length, config.n_embd // config.n_head)
        past = {f"past{n}": 0.3 * torch.randn(shape) for n in range(2 * config.n_layer)}
        return {"input_ids": tokens[:, :1].contiguous(), **past}

    def forward(self, first: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not self.decodes:
            return (self.model(first, *rest)[0],)
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(rest[::2], rest[1::2])):
            cache.update(keys, values, layer)
        logits = self.model(first, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    def export(self, path: Path) -> None:
        """With the tracing exporter, which takes seconds and needs no other package."""
        feed = self.feed(2)
        axes = {name: {0: "batch"} for name in feed}
        axes |= {name: {0: "batch", 2: "past"} for name in feed if name.startswith("past")}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self,
                tuple(feed.values()),
                path,
                input_names=list(feed),
                dynamic_axes=axes,
                opset_version=18,
                dynamo=False,
            )


def place(case: Case, precision: str, emulated: bool) -> None:
    """Moves the model to where PyTorch runs it. fp32 is true fp32 on both sides."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    case.to("cpu" if emulated else "cuda", torch.half if precision == "fp16" else torch.float)


def caller(function: Callable[..., Any], case: Case, batch: int) -> Callable[[], Any]:
    """Calls `function` on the case's inputs, placed as its weights are, and waits for it."""
    like = next(case.parameters())
    inputs = [
        tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)
        for tensor in case.feed(batch).values()
    ]

    def run(inputs: Sequence[Any]) -> Any:
        with torch.no_grad():
            outputs = function(*inputs)
        if like.is_cuda:
            torch.cuda.synchronize()
        return outputs

    return repeated(run, inputs, case)


def repeated(
    run: Callable[[Sequence[Any]], Any], inputs: list[Any], case: Case
) -> Callable[[], Any]:
    """A decoder's call gets the cache of the call before it, so that no length comes twice."""

    def call() -> Any:
        outputs = run(inputs)
        if case.decodes:
            inputs[1:] = outputs[1:]
        return outputs

    return call


def _build(name: str, small: bool) -> Any:
    tiny = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes: dict[str, Any]
    if name == "minilm":
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        sizes = tiny | {"intermediate_size": 64, "vocab_size": 100} if small else sizes
        return transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    if name == "resnet50":
        sizes = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]} if small else {}
        config = transformers.ResNetConfig(num_labels=1000, **sizes)
        return transformers.ResNetForImageClassification(config)
    if name == "vit":
        sizes = tiny | {"intermediate_size": 64, "image_size": 32} if small else {}
        return transformers.ViTForImageClassification(
            transformers.ViTConfig(num_labels=1000, **sizes)
        )
    sizes = tiny | {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0} if small else {}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
