"""What a new user tries first: folders, pictures, decoders, and the settings."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from engine.files.hub import locate
from engine.graph.ports import grouped


def test_a_folder_stands_for_its_model(cli):
    Path("exported/onnx").mkdir(parents=True)
    assert "has no ONNX model" in cli.error("run exported")
    shutil.copy("dense.onnx", "exported/onnx/model.onnx")
    shutil.copy("encoder.onnx", "exported/onnx/other.onnx")
    result = cli("run exported")
    assert "using onnx/model.onnx" in result.err and "Made-up inputs: x " in result.err


def test_a_picture_is_told_from_an_input_file(cli):
    Path("cat.jpg").write_bytes(b"\xff\xd8\xff\xe0\x00\x10JFIF" + bytes(range(256)))
    assert "in .npy, .npz or JSON files" in cli.error("run dense.onnx -i cat.jpg")


def test_a_decoder_gets_its_head_size_and_its_inputs_are_grouped(cli):
    def cache(prefix, length):
        names = (f'"{prefix}.{n}.{part}"' for n in range(3) for part in ("key", "value"))
        return [(f"float16[batch, 2, {length}, kv_cache_dim]", name) for name in names]

    pasts, presents = cache("past_key_values", "past"), cache("present", "total")
    layers = [
        f"""y{n}, {presents[2 * n][1]}, {presents[2 * n + 1][1]} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2>
        (x, x, x, {pasts[2 * n][1]}, {pasts[2 * n + 1][1]}, last, total)"""
        for n in range(3)
    ]
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[batch, new] input_ids, int64[batch, total] attention_mask,
            {", ".join(map(" ".join, pasts))})
        => (float16[batch, new, 64] y2, {", ".join(map(" ".join, presents))})
        <int64[1] one = {{1}}> {{
            x = Gather(words, input_ids)   sums = ReduceSum <keepdims = 0> (attention_mask, one)
            ends = Sub(sums, one)   last = Cast <to = 6> (ends)
            size = Shape <start = 1> (attention_mask)   total = Cast <to = 6> (size)
            {" ".join(layers)} }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f2"), "words"))
    onnx.save(model, "open.onnx")
    assert "past_key_values.{0..2}.key float16[1, 2, 0, 32]" in cli("run open.onnx").err
    head = cli("inspect open.onnx").out.partition("\nplacement")[0]
    assert "'present.{0..2}.value'" in head and "GroupQueryAttention×3" in head
    assert "weights: " in head and "constants" not in head


def test_only_names_that_count_up_alike_are_grouped():
    names = ["a0", "b", "a1", "a2", "a4", "a5", "c01", "c02", "c03"]
    found = grouped([*((name, "") for name in names), ("a6", "other")])
    assert [name for name, _ in found] == ["a{0..2}", "b", "a4", "a5", *names[-3:], "a6"]


def test_the_settings_and_where_each_came_from(cli, monkeypatch):
    Path("e.toml").write_text('threads = 3\nprecision = "tf32"\ndevices.cpu.idle_limit = "1MiB"')
    monkeypatch.setenv("ENGINE_THREADS", "2")
    rows = [line.split() for line in cli("config --config e.toml --weights int8").out.splitlines()]
    assert ["threads", "2", "ENGINE_THREADS"] in rows and ["precision", "tf32", "e.toml"] in rows
    assert ["devices.cpu.idle_limit", "1.0", "MiB", "e.toml"] in rows
    assert ["allocator", "pooled", "default"] in rows
    found = cli.json("config --weights int8")["weights"]
    assert found == {"value": "int8", "from": "the command line"}


def test_a_portable_file_is_the_size_of_its_model(cli):
    cli("compile encoder.onnx -o portable.engine --portable")
    cli("compile encoder.onnx -o whole.engine")
    names = "encoder.onnx", "portable.engine", "whole.engine"
    model, portable, whole = (Path(name).stat().st_size for name in names)
    assert portable < min(1.1 * model, whole - 50_000)
    assert len({str(cli.json(f"run {name}")["outputs"]) for name in names}) == 1


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        ("hf://a/b@refs/pr/3/onnx/m.onnx", ("a/b", "refs/pr/3", "onnx/m.onnx")),
        ("hf://a/b@refs%2Fpr%2F3/m.onnx", ("a/b", "refs/pr/3", "m.onnx")),
        ("hf://models/a/b@v1/m.onnx", ("a/b", "v1", "m.onnx")),
        ("hf://models/a/b", ("a/b", None, "")),
    ],
)
def test_hub_addresses(address, parts):
    repository, path = locate(address)
    assert (repository.name, repository.revision, path) == parts
    assert locate(repository.address(path)) == (repository, path)
