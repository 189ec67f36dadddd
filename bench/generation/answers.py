"""python -m bench.generation.answers [CHECK ...]: generation against its oracles.

chats       greedy replies from a real checkpoint equal those of transformers
families    so do each family's and each rope scaling's tokens, on small random models
perplexity  weights="int4" is within 2% of the int4 model that GenAI's builder makes
batch       each of eight prompts in a batch gets the tokens that it gets alone, near-ties aside
"""

import argparse
import operator
import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import engine
from bench.models.narrowing import genai_folder
from engine.tools.peer import open_onnxruntime

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "Tell me a story about a lighthouse keeper who is afraid of the dark.",
    "Compare trains and bicycles as ways to get to work.",
    "Explique en français pourquoi les crêpes sont plates. 🥞",
    "List ten things to pack for a walk in the mountains.",
    "What does a compiler do?",
    "How do I bake bread?",
]
_GREEDY = {"max_new_tokens": 64, "temperature": 0, "stop_tokens": ()}
_TRAINED = {"original_max_position_embeddings": 32, "factor": 8.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _TRAINED
_SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama, llama3 rope": ("llama", {"rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "qwen2": ("qwen2", {}),
    "qwen2, sliding window": ("qwen2", _SLIDING),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, yarn rope": ("qwen3", {"rope_scaling": {"rope_type": "yarn"} | _TRAINED}),
}
#: Logits this close may change places when sums are taken in another order.
_NEAR_TIE = 0.01

#: A line to print, and whether it is as it should be.
Findings = Iterator[tuple[str, bool]]


def chats() -> Findings:
    generator = engine.Generator(_checkpoint(), device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)
    for question in QUESTIONS[:5]:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        wanted = _greedy(oracle, ids)
        same = _shared(list(generator.tokens(ids, **_GREEDY)), wanted)
        text = "".join(generator.chat(messages, **_GREEDY))
        is_right = same == len(wanted) and text == tokenizer.decode(
            wanted, skip_special_tokens=True
        )
        yield f"{same} of {len(wanted)} tokens for {question!r}", is_right


def families() -> Findings:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    for name, (family, settings) in _FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes, **settings)
        oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in oracle.requires_grad_(False).parameters():
            parameter += 0.2 * torch.randn_like(parameter)  # Biases start at 0, and gains at 1.
        ids = torch.randint(300, (40,)).tolist()
        with tempfile.TemporaryDirectory() as folder:
            oracle.save_pretrained(folder, max_shard_size="100KB")
            tokens = list(engine.Generator(folder, device="cpu").tokens(ids, **_GREEDY))
        same = _shared(tokens, wanted := _greedy(oracle, ids))
        yield f"{same} of {len(wanted)} tokens for {name}", same == len(wanted)


def perplexity() -> Findings:
    text = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    ids = np.array([transformers.AutoTokenizer.from_pretrained(REPO)(text)["input_ids"]])
    feed, found = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, {}
    for weights in "stored", "int8", "int4":
        model = engine.Generator(_checkpoint(), device="cpu", weights=weights).model
        found[weights] = _perplexity(model.stream()(feed)["logits"][0], ids[0])
    caches = [port for port in model.inputs if port.name not in feed]
    feed |= {p.name: np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in caches}
    with tempfile.TemporaryDirectory() as folder:
        genai_folder(_checkpoint(), Path(folder))
        logits = open_onnxruntime(f"{folder}/model.onnx", None)(feed)[0]
    found["GenAI's int4"] = _perplexity(logits[0], ids[0])
    figures = ", ".join(f"{name} {value:.3f}" for name, value in found.items())
    yield f"over {ids.size} tokens: {figures}", found["int4"] <= 1.02 * found["GenAI's int4"]


def batch() -> Findings:
    for weights in "stored", "int4":
        generator = engine.Generator(_checkpoint(), device="cpu", weights=weights)
        yield from ((f"{weights}, {line}", holds) for line, holds in _batch(generator))


def _batch(generator: engine.Generator) -> Findings:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)
    prompts = [tokenizer(question)["input_ids"] for question in QUESTIONS]
    together: list[list[int]] = [[] for _ in prompts]
    for number, token in generator.batch(prompts, **_GREEDY):
        together[number].append(token)
    for question, ids, tokens in zip(QUESTIONS, prompts, together):
        alone = list(generator.tokens(ids, **_GREEDY))
        same, gap = _shared(tokens, alone), 0.0
        if same < len(alone):
            before = np.array([ids + alone[:same]])
            step = generator.model.stream()(input_ids=before, attention_mask=np.ones_like(before))
            gap = abs(step["logits"][0, -1, alone[same]] - step["logits"][0, -1, tokens[same]])
        parting = f", then logits {gap:.1e} apart" * (same < len(alone))
        yield f"{same} of {len(alone)} tokens for {question!r}{parting}", gap < _NEAR_TIE


def _checkpoint() -> str:
    return snapshot_download(REPO, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def _greedy(oracle: torch.nn.Module, ids: list[int]) -> list[int]:
    oracle.generation_config.eos_token_id = None
    prompt, count = torch.tensor([ids]), _GREEDY["max_new_tokens"]
    mask = torch.ones_like(prompt)
    whole = oracle.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return whole[0, len(ids) :].tolist()


def _shared(tokens: list[int], wanted: list[int]) -> int:
    return len(list(takewhile(bool, map(operator.eq, tokens, wanted))))


def _perplexity(logits: np.ndarray, ids: np.ndarray) -> float:
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:-1]), torch.tensor(ids[1:]))
    return float(loss.exp())


def main() -> int:
    checks = {check.__name__: check for check in (chats, families, perplexity, batch)}
    parser = argparse.ArgumentParser(
        prog="python -m bench.generation.answers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="*", default=list(checks), metavar="CHECK")
    if unknown := set(names := parser.parse_args().checks) - set(checks):
        parser.error(f"there is no check {unknown.pop()!r}; choose from {', '.join(checks)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    transformers.logging.disable_progress_bar()
    failures = 0
    for name in names:
        for line, holds in checks[name]():
            print(f"{'ok    ' if holds else 'FAILED'} {name}: {line}", flush=True)
            failures += not holds
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
