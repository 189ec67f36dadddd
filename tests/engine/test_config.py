"""Config from arguments, the environment and files, as people write them."""

import os
import pickle
from pathlib import Path

import pytest

import engine
from engine.config import Config, DeviceSettings, resolve
from engine.errors import ConfigError
from tests.engine.samples import dense
from tests.systems import WINDOWS

SAMPLE = """\
device = "CUDA:0"
threads = 4
idle_limit = "2 GB"

[devices.gpu]
allocator = "naive"
memory_limit = "2GiB"

[placement]
"input_ids" = "CPU"
"embeddings.*" = "gpu"
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for variable in list(os.environ):
        if variable.startswith("ENGINE_"):
            monkeypatch.delenv(variable)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "engine.toml"
    path.write_text(SAMPLE)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(file, encoding, newline):
    file.write_text(SAMPLE, encoding=encoding, newline=newline)
    config = resolve(file)
    assert (config.device, config.threads) == ("cuda:0", 4)
    assert config.placement == (("input_ids", "cpu"), ("embeddings.*", "cuda:0"))
    assert config.for_device("cuda") == DeviceSettings("naive", 2 << 30, 2 * 10**9)
    assert config.for_device("cpu") == DeviceSettings("pooled", None, 2 * 10**9)
    assert {config: 1}[pickle.loads(pickle.dumps(config))] == 1


def test_arguments_beat_variables_which_beat_the_file(file, monkeypatch):
    monkeypatch.setenv("ENGINE_CONFIG", str(file))
    monkeypatch.setenv("ENGINE_THREADS", "2")
    monkeypatch.setenv("ENGINE_DEVICE", "")
    monkeypatch.setenv("ENGINE_PLAN_MEMORY", "False")
    monkeypatch.setenv("ENGINE_PLACEMENT", "a.*=cpu, b = gpu")
    config = resolve(threads=None)
    assert (config.device, config.threads, config.plan_memory) == ("cuda:0", 2, False)
    assert config.placement == (("a.*", "cpu"), ("b", "cuda:0"))
    assert resolve(threads=1).threads == 1
    assert resolve(threads="auto").threads is None


def test_an_argument_beats_the_files_device_table(file):
    settings = resolve(file, allocator="exact").for_device("cuda:0")
    assert (settings.allocator, settings.memory_limit) == ("exact", 2 << 30)
    settings = resolve(file, devices={"cuda": {"idle_limit": 0}}).for_device("cuda:0")
    assert settings == DeviceSettings("naive", 2 << 30, 0)


def test_a_config_is_changed_only_by_arguments(file, monkeypatch):
    config = resolve(file)
    monkeypatch.setenv("ENGINE_DEVICE", "cpu")
    assert resolve(config) == config
    assert resolve(config, precision="FP16").precision == "fp16"


def test_the_cache_directory(file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert resolve().cache_dir == tmp_path / "tensor-engine"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("LOCALAPPDATA", str(local := tmp_path / "local"))
    assert resolve().cache_dir == (local if WINDOWS else Path.home() / ".cache") / "tensor-engine"
    file.write_text('cache_dir = "kernels"')
    assert resolve(file).cache_dir == tmp_path / "kernels"


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("device", "GPU", "cuda:0"),
        ("device", " cuda ", "cuda:0"),
        ("device", "gpu:1", "cuda:1"),
        ("device", "CPU:0", "cpu"),
        ("device", "TPU:3", "tpu:3"),
        ("allocator", "Naive", "naive"),
        ("allocator", "my.module:Pool", "my.module:Pool"),
        ("memory_limit", "1.5 gib", 3 << 29),
        ("memory_limit", "512M", 512_000_000),
        ("memory_limit", "2\N{NO-BREAK SPACE}GB", 2_000_000_000),
        ("memory_limit", 2e9, 2_000_000_000),
        ("memory_limit", "4096", 4096),
    ],
)
def test_spellings(key, written, meant):
    assert getattr(Config(**{key: written}), key) == meant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('alocator = "naive"', "did you mean 'allocator'"),
        ('[devices.cpu]\nmemory-limit = "1GB"', "cpu.*did you mean 'memory_limit'"),
        ("[devices.cpu]\nthreads = 2", "cpu.*unknown config key 'threads'"),
        ("[devices.gpu]\nidle_limit = 1\n[devices.cuda]\nidle_limit = 2", "two tables"),
        ('devices = ["cpu"]', "devices: expected a table"),
        ('memory_limit = "1,5 GB"', "memory_limit.*1,5 GB"),
        ("memory_limit = -1", "memory_limit"),
        ("memory_limit = 0.5", "memory_limit"),
        ("threads = true", "threads.*whole number"),
        ("threads = 1000000", "threads.*to 1024"),
        ('precision = "fp8"', "fp32, tf32, fp16"),
        ('plan_memory = "maybe"', "true or false"),
        ("device = 0", "device: expected a name"),
        ("device = cpu", "not valid TOML.*line 1"),
        ('[placement]\nencoder.layer = "cpu"', "put quotes"),
    ],
)
def test_a_bad_file_names_the_cause(file, text, message):
    file.write_text(text)
    with pytest.raises(ConfigError, match=f"engine.toml.*{message}"):
        resolve(file)


def test_unreadable_files(file):
    with pytest.raises(ConfigError, match=r"cannot read.*missing"):
        resolve(file.with_name("missing"))
    file.write_text(SAMPLE, encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        resolve(file)


def test_misspelt_arguments_and_variables(monkeypatch):
    with pytest.raises(ConfigError, match="did you mean 'threads'"):
        resolve(thread=None)
    monkeypatch.setenv("ENGINE_DEVISE", "cpu")
    with pytest.warns(UserWarning, match="did you mean ENGINE_DEVICE"):
        assert resolve().device == "auto"
    monkeypatch.delenv("ENGINE_DEVISE")
    monkeypatch.setenv("ENGINE_THREADS", "many")
    with pytest.raises(ConfigError, match="ENGINE_THREADS"):
        resolve()


@pytest.mark.parametrize("name", ["poled", "no_such_module:Pool"])
def test_an_unknown_allocator_of_an_absent_device_is_an_error(name):
    with pytest.raises(ConfigError, match=f"cuda:7: .*{name}"):
        engine.load(dense(), device="cpu", devices={"cuda:7": {"allocator": name}})
