"""A tiny model with MiniLM's inputs, outputs and files, for tests that must not download it."""

import onnx

from tests.engine.samples import WIDTH, transformer

NAMES = {
    "ids": "input_ids",
    "mask": "attention_mask",
    "y": "last_hidden_state",
    "table": "embeddings.word_embeddings.weight",
}
WORDS = ["[PAD]", "[UNK]", "a", "the", "man", "guitar", "song", "bank", "money", "rates", "crowd"]


def encoder():
    model = onnx.ModelProto.FromString(transformer())
    graph = model.graph
    for each in (*graph.input, *graph.output, *graph.initializer):
        each.name = NAMES.get(each.name, each.name)
    for node in graph.node:
        node.name = f"/encoder/{node.output[0]}/{node.op_type}"
        node.input[:] = [NAMES.get(name, name) for name in node.input]
        node.output[:] = [NAMES.get(name, name) for name in node.output]
    graph.input.append(graph.input[0])
    graph.input[-1].name = "token_type_ids"
    assert graph.output[0].type.tensor_type.shape.dim[2].dim_value == WIDTH
    return model


def write_repo(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    (folder / "onnx").mkdir(parents=True)
    onnx.save(encoder(), folder / "onnx" / "model.onnx")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
