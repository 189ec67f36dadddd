"""Which file of a folder or a repository is the model."""

import shutil
from itertools import product

import onnx
import pytest

import engine
from engine.frontends.folders import ModelFiles
from tests.engine.samples import dense
from tests.language_models import write_checkpoint, write_json, write_reciter


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def test_the_choice_among_several_exports_is_told(tmp_path):
    names = [
        "decoder_model",
        "decoder_model_merged",
        "model_bnb4",
        "model_fp16",
        "model_q4",
        "model",
    ]
    touch(tmp_path, "config.json", *(f"onnx/{name}.onnx" for name in names))
    assert (
        ModelFiles(tmp_path / "onnx/model_fp16.onnx").config.label
        == f"{tmp_path.as_posix()}/config.json"
    )
    while len(names) > 1:
        with pytest.warns(UserWarning, match=f"using onnx/{names[-1]}.onnx; .*onnx/{names[0]}"):
            assert ModelFiles(tmp_path).model == f"{tmp_path.as_posix()}/onnx/{names[-1]}.onnx"
        (tmp_path / f"onnx/{names.pop()}.onnx").unlink()


def test_a_known_checkpoint_comes_before_its_exports(tmp_path):
    touch(tmp_path, "model.safetensors", "onnx/model.onnx")
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    with pytest.warns(UserWarning, match="using the safetensors checkpoint"):
        assert ModelFiles(tmp_path).model.endswith("config.json")
    assert ModelFiles(tmp_path / "onnx").model.endswith("model.onnx")
    write_json(tmp_path / "config.json", {"model_type": "gemma"})
    assert ModelFiles(tmp_path).model.endswith("model.onnx")


def test_a_genai_folder_names_its_file_its_ports_and_its_defaults(tmp_path):
    model = onnx.load(write_reciter(tmp_path, [*b"abc"]) / "model.onnx")
    names = {"input_ids": "ids", "logits": "scores", "past_key": "k.0.in", "past_value": "v.0.in"}
    names |= {"present_key": "k.0.out", "present_value": "v.0.out"}
    for port in (*model.graph.input, *model.graph.output):
        port.name = names.get(port.name, port.name)
    for ends in (each for node in model.graph.node for each in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    onnx.save(model, tmp_path / "other.onnx")
    inputs = {"input_ids": "ids", "past_key_names": "k.%d.in", "past_value_names": "v.%d.in"}
    outputs = {
        "logits": "scores",
        "present_key_names": "k.%d.out",
        "present_value_names": "v.%d.out",
    }
    decoder = {"filename": "other.onnx", "inputs": inputs, "outputs": outputs}
    layout = {"decoder": decoder, "context_length": 9, "eos_token_id": ord("c")}
    write_json(tmp_path / "genai_config.json", {"model": layout, "search": {"do_sample": False}})
    generator = engine.Generator(tmp_path, device="cpu")
    assert "".join(generator.complete("x")) == "ab" and generator.context_length == 9
    decoder["filename"] = "../other.onnx"
    write_json(tmp_path / "genai_config.json", {"model": layout})
    with pytest.raises(engine.ModelError, match="outside the model's folder"):
        engine.Generator(tmp_path)


def test_a_saved_executable_in_the_models_folder(tmp_path):
    generator = engine.Generator(write_reciter(tmp_path, [*b"abc"]), device="cpu")
    generator.model.executable.save(tmp_path / "model.engine")
    (tmp_path / "model.onnx").unlink()
    assert "".join(engine.Generator(tmp_path / "model.engine").complete("x")) == "abc"


def test_no_code_of_the_folder_is_run(tmp_path):
    write_checkpoint(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (tmp_path / "modeling.py").write_text("raise SystemExit")
    assert list(engine.Generator(tmp_path, device="cpu").tokens([1], max_new_tokens=1))


def test_what_is_not_a_language_model_is_refused(tmp_path):
    def refused(source, words):
        with pytest.raises(engine.ModelError, match=words):
            engine.Generator(source, device="cpu").complete("x")

    refused("owner/repo", "no folder owner/repo; a repository is written hf://")
    refused("hf://owner", "names no repository")
    refused(b"bytes", "a path or hf://")
    refused(tmp_path, "has no ONNX model")
    onnx.save(dense(), tmp_path / "model.onnx")
    refused(tmp_path, "not a decoder with a cache: it has no output 'logits'")
    (write_reciter(tmp_path, [1]) / "tokenizer.json").write_text("{")
    refused(tmp_path, r"cannot read the tokenizer\.json")
    (tmp_path / "tokenizer.json").unlink()
    refused(tmp_path, r"has no tokenizer\.json")
    (tmp_path / "config.json").write_text("{")
    refused(tmp_path, r"config\.json is not valid JSON")


def test_only_the_chosen_files_of_a_repository_are_downloaded(tmp_path, monkeypatch):
    remote, snapshot, fetched = tmp_path / "remote", tmp_path / "snapshots/commit", set()
    write_checkpoint(remote, shards=2)
    touch(remote, "onnx/model.onnx", "pytorch_model.bin", "modeling.py")

    def download(repo, name, revision):
        assert repo == "owner/repo" and revision in ("v1", "commit")
        snapshot.mkdir(parents=True, exist_ok=True)
        path = shutil.copy(remote / name, snapshot / name)
        fetched.add(name)
        return path

    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: names)
    with pytest.warns(UserWarning, match="safetensors"):
        generator = engine.Generator("hf://owner/repo@v1", device="cpu")
    assert generator.source == "hf://owner/repo@v1/config.json"
    side_files = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert fetched == {name for name in names if "safetensors" in name} | side_files
    touch(remote, "adapter_config.json")
    names.append("adapter_config.json")
    for load, path in product(
        (engine.Generator, engine.load), ("", "/config.json", "/onnx/model.onnx")
    ):
        with pytest.raises(engine.UnsupportedError, match=r"adapter_config\.json"):
            load(f"hf://owner/repo@v1{path}", device="cpu")


@pytest.mark.parametrize("load", [engine.Generator, engine.load])
def test_an_adapter_is_refused_by_name(tmp_path, load):
    def refused(path):
        with pytest.raises(engine.UnsupportedError, match=r"adapter_config\.json"):
            load(tmp_path / path, device="cpu")

    touch(tmp_path, "adapter_config.json")
    refused("")
    write_checkpoint(tmp_path)
    touch(tmp_path, "model.onnx", "onnx/model.onnx")
    for path in "", "config.json", "model.onnx", "onnx", "onnx/model.onnx":
        refused(path)
