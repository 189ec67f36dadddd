"""`engine generate` and `engine chat`."""

import io
import os
import subprocess
import sys

import pytest

from tests.engine.samples import ROOT
from tests.language_models import TEMPLATE, write_json, write_reciter
from tests.systems import OWN_CONSOLE, press_ctrl_c


@pytest.fixture(autouse=True)
def model(cli, tmp_path):
    return write_reciter(tmp_path / "lm", [*"Fox\x1bé".encode()])


@pytest.fixture
def piped(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_generate_gives_only_the_text_on_stdout(cli):
    result = cli("generate lm Say")
    assert result.out == "Fox\x1bé\n"
    assert "3 prompt tokens at " in result.err and "7 new tokens at " in result.err
    assert result.err.endswith(" tokens/s; the model ended its text\n")
    assert cli("generate lm Say --stop x --stop z").out == "Fo\n"
    assert cli("generate lm Say -n 1").err.endswith("1 new token; reached the most new tokens\n")


def test_sampling_flags_repeat_with_a_seed(cli):
    flags = "--temperature 2 --top-k 200 --top-p .9 --min-p .01 --repetition-penalty 1.1 -n 40"
    first, again, other = (cli(f"generate lm Say {flags} --seed {seed}").out for seed in (1, 1, 2))
    assert first == again != other


def test_any_option_can_override_the_models_files(cli, model):
    write_json(model / "generation_config.json", {"num_beams": 4})
    assert "num_beams=4 is not supported" in cli.error("generate lm Say")
    assert cli("generate lm Say --option num_beams=1 --option max_length=5").out == "Fo\n"
    assert "KEY=JSON" in cli.error("generate lm Say --option num_beams")


def test_the_prompt_may_come_from_a_pipe(cli, piped):
    piped(b"\xef\xbb\xbfa\r\no\r\n")
    result = cli("generate lm")
    assert result.out == "x\x1bé\n" and result.err.startswith("3 prompt tokens")
    piped(b"\xff")
    assert "not UTF-8" in cli.error("generate lm")


def test_a_chat_in_a_pipe_answers_each_line_and_remembers(cli, piped):
    piped(b"\xef\xbb\xbfHi\r\n\r\nHi\n")
    result = cli("chat lm --system Brief")
    assert result.out == "Fox\x1bé\n" * 2
    assert [line.split()[0] for line in result.err.splitlines()] == ["36", "23"]


def test_the_limits_are_stated(cli, model):
    write_json(model / "config.json", {"n_positions": 4})
    assert "5 tokens, and the model's context holds 4" in cli.error("generate lm Hello")
    assert cli("generate lm Say").err.endswith("the model's context is full\n")
    assert "top_p" in cli.error("generate absent Say --top-p 7")


@pytest.fixture
def endless(model):
    """Starts a command on a model with no end token and no limit."""
    write_json(model / "config.json", {})
    write_json(model / "tokenizer_config.json", {"chat_template": TEMPLATE})
    started = []

    def start(*words, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, "-m", "engine.cli", *words]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
        started.append(subprocess.Popen(command, env=environment, **OWN_CONSOLE, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:  # This closes its pipes and waits.
            pass


def test_ctrl_c_stops_cleanly(endless):
    process = endless("generate", "lm", "Say")
    assert process.stdout.read(3) == b"Fox"
    press_ctrl_c(process)
    out, err = process.communicate()
    assert process.returncode == 130 and out.endswith(b"\n")
    assert err.rstrip().endswith(b"; interrupted") and err.count(b"\n") == 1


def test_a_closed_pipe_stops_quietly(endless):
    process = endless("generate", "lm", "Say")
    assert process.stdout.read(3) == b"Fox"
    process.stdout.close()
    assert process.stderr.read() == b""


@pytest.mark.needs("openpty")
def test_at_a_terminal_ctrl_c_ends_only_the_reply(endless):
    ours, theirs = os.openpty()
    process = endless("chat", "lm", stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def wait_for(*texts):
        seen = b""
        for text in texts:
            while text not in seen:
                seen += os.read(ours, 4096)
            seen = seen.partition(text)[2]

    wait_for(b"Compiling", b"> ")
    for _ in range(2):
        os.write(ours, b"Hi\n")
        wait_for(rb"Fox\x1b")
        press_ctrl_c(process)
        wait_for(b"interrupted", b"> ")
    os.write(ours, b"\x04")
    assert process.wait() == 0
    os.close(ours)
