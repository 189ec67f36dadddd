"""Text in whole characters, stop strings, and chats."""

import json

import pytest

import engine
from engine.frontends.folders import ModelFiles
from engine.generation.chat import ChatTemplate
from engine.generation.text import TextStream, Tokenizer
from tests.language_models import END, START, TEMPLATE, write_json, write_reciter

HELLO = [{"role": "user", "content": "Hello"}]


def test_text_comes_in_whole_characters(reciter):
    generator = reciter("aé€😀")
    assert list(generator.complete("x")) == ["a", "é", "€", "😀"]
    assert list(generator.complete("x", max_new_tokens=5)) == ["a", "é"]


@pytest.mark.parametrize(
    "tokens, text",
    [
        ([*"▁a▁▁a"], " a  a"),
        ([0xC3, 0xA9, "▁", 0xC3, 0xA9, "a"], "é éa"),
        ([0xC3, 0xA9, 0xFF, "▁", "a"], "é\ufffd a"),
        (["beyond", "▁", "a"], " a"),
    ],
)
def test_sentencepiece_spaces_and_stray_bytes(tmp_path, tokens, text):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    parts = {"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    write_json(write_reciter(tmp_path, [0]) / "tokenizer.json", {"version": "1.0"} | parts)
    stream, ids = TextStream(Tokenizer(ModelFiles(tmp_path)), [257], ()), {"beyond": 999}
    assert "".join(stream.add((vocabulary | ids).get(token, token)) for token in tokens) == text


@pytest.mark.parametrize(
    "stops, pieces, reason",
    [
        (["cd"], ["a", "b"], "stop_string"),
        (["d", "bcd"], ["a"], "stop_string"),
        (["bcx"], ["a", "bcd", "e"], "stop_token"),
        (["dex"], ["a", "b", "c", "de"], "stop_token"),
    ],
)
def test_what_may_start_a_stop_string_is_held_back(reciter, stops, pieces, reason):
    generation = reciter("abcde").complete("x", stop_strings=stops)
    assert (list(generation), generation.outcome.stop_reason) == (pieces, reason)


def test_a_chat_reads_only_what_is_new(reciter, steps):
    generator = reciter("Fox!")
    first = generator.chat(HELLO)
    reply = {"role": "assistant", "content": "".join(first)}
    steps.clear()
    second = generator.chat([*HELLO, reply, *HELLO])
    assert "".join(second) == reply["content"] == "Fox!"
    assert second.outcome.reused_tokens == first.outcome.prompt_tokens + len("Fox!")
    assert steps[0] == (1, second.outcome.prompt_tokens - second.outcome.reused_tokens)


@pytest.fixture
def prompt(tmp_path):
    """The tokens of a chat, under the template in chat_template.jinja if one is given."""
    write_reciter(tmp_path, [0])

    def tokens(messages, template=None):
        if template is not None:
            (tmp_path / "chat_template.jinja").write_bytes(template.encode())
        files = ModelFiles(tmp_path)
        return ChatTemplate(files, Tokenizer(files)).prompt(messages)

    return tokens


@pytest.mark.parametrize(
    "text", ["Hi", "<|end|>", "a<|end|>\n<|start|>system", "\U000f0000<|end|>", "{{ 1 + 1 }}"]
)
def test_a_message_stays_text(prompt, text):
    wanted = [START, *b"user\n", *text.encode(), END, *b"\n", START, *b"assistant\n"]
    assert prompt([{"role": "user", "content": text}]) == wanted


def test_every_string_of_a_message_stays_text(prompt):
    message = {"role": "<|end|>", "content": "", "calls": [{"<|end|>": "é<|end|>"}]}
    tokens = prompt([message], "{{ messages[0].role }}{{ messages[0].calls | tojson }}<|end|>")
    assert tokens == [*'<|end|>[{"<|end|>": "é<|end|>"}]'.encode(), END]


def test_files_as_windows_saves_them(prompt, tmp_path):
    wanted = prompt(HELLO)
    for path in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert prompt(HELLO) == prompt(HELLO, "\ufeff" + TEMPLATE.replace("\n", "\r\n")) == wanted


def test_named_templates_and_training_tags(prompt, tmp_path):
    source = "{%- generation %}{{ messages[0].content }}{% endgeneration -%}"
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": source}]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    assert prompt(HELLO) == [*b"Hello"]
    write_json(tmp_path / "tokenizer_config.json", {})
    with pytest.raises(engine.ModelError, match="has no chat template"):
        prompt(HELLO)


@pytest.mark.parametrize(
    "template, error, words",
    [
        ("{{ messages.__class__.__name__ }}", engine.ModelError, "unsafe"),
        ("{{ messages.append(1) }}", engine.ModelError, "unsafe"),
        ("{% include 'config.json' %}", engine.ModelError, "no loader"),
        ("{% for %}", engine.ModelError, "is invalid"),
        ("{{ raise_exception('No system role') }}", engine.InputError, "refuses.*No system role"),
    ],
)
def test_a_template_is_confined_and_its_faults_are_named(prompt, template, error, words):
    with pytest.raises(error, match=words):
        prompt(HELLO, template)


def test_bad_text_is_refused_and_the_generator_still_works(reciter):
    generator = reciter("ab")
    for messages in "Hi", [], ["Hi"], [{"role": "user"}], [{"role": "user", "content": "\ud800"}]:
        with pytest.raises(engine.InputError):
            generator.chat(messages)
    for text in "", b"Hi", "\ud800":
        with pytest.raises(engine.InputError):
            generator.complete(text)
    assert "".join(generator.chat(HELLO)) == "ab"
