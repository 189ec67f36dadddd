"""generation_config.json means what it means to transformers, or is refused by name."""

import numpy as np
import pytest

import engine
from engine.generation import options as module
from engine.generation.options import Options
from engine.generation.sampling import candidates
from tests.language_models import CONFIG, END, write_checkpoint, write_json, write_reciter

PROMPT = [5, 9, 77, 5, 9]


def cases(usual):
    """Each changes the tokens `usual`, which the model would give."""
    a, b, c, d = usual[:4]
    return [
        {"eos_token_id": b, "min_new_tokens": 6},
        {"eos_token_id": [b, c], "min_length": len(PROMPT) + 2},
        {"eos_token_id": d, "min_length": 99, "min_new_tokens": 1},
        {"max_new_tokens": None, "max_length": len(PROMPT) + 3},
        {"suppress_tokens": [a, c, 9999]},
        {"begin_suppress_tokens": [a]},
        {"bad_words_ids": [[b, c], [END]]},
        {"sequence_bias": [[[a, 7], 9.0], [[c], -1.5]], "repetition_penalty": 1.2},
        {"sequence_bias": [[[5], 20.0], [[9], 20.0]], "no_repeat_ngram_size": 3},
        {"sequence_bias": [[[5], 20.0], [[9], 30.0]], "encoder_no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 9.0},
        {"forced_eos_token_id": 7},
        {"exponential_decay_length_penalty": [2, 1.8]},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("model"), np.float32, num_hidden_layers=1)
    return folder, list(engine.Generator(folder, device="cpu").tokens(PROMPT, max_new_tokens=12))


def test_greedy_tokens_are_transformers(model, transformers):
    import torch

    folder, usual = model
    first = {"forced_bos_token_id": 5, "begin_suppress_tokens": list(range(128))}
    for prompt, case in [*((PROMPT, case) for case in cases(usual)), ([3], first)]:
        settings = {"eos_token_id": END, "max_new_tokens": 12} | case
        write_json(folder / "generation_config.json", settings)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        wanted = theirs.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
        wanted = wanted[: -1 if wanted[-1] in np.ravel(settings["eos_token_id"]) else None]
        generator = engine.Generator(folder, device="cpu")
        assert list(generator.tokens(prompt)) == wanted != usual, case
        assert [x for n, x in generator.batch([[1, 2], prompt]) if n] == wanted, case
    (folder / "generation_config.json").unlink()


def test_the_gpu_gives_the_same_tokens(model, gpu):
    folder, usual = model
    here, there = (engine.Generator(folder, device=device) for device in ("cpu", gpu))
    for case in (
        {"stop_tokens": usual[1], "min_new_tokens": 2},
        {"begin_suppress_tokens": usual[0], "temperature": 1, "repetition_penalty": 1.3},
        {"bad_words_ids": [usual[1:3]]},
    ):
        options = case | {"max_new_tokens": 4, "seed": 1}
        wanted = list(here.batch([PROMPT, [1]], **options))
        assert list(there.batch([PROMPT, [1]], **options)) == wanted, case


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"typical_p": 0.6, "top_k": 0},
        {"epsilon_cutoff": 0.02, "temperature": 1.5},
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.05, "top_k": 0},
        {"top_h": 0.5, "temperature": 2.0},
        {"top_h": 0.9, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 0.01},
    ],
    ids=str,
)
def test_the_filters_leave_the_chances_that_transformers_does(model, transformers, settings):
    import torch

    theirs = transformers.AutoModelForCausalLM.from_pretrained(model[0])
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    made = theirs.generate(
        torch.tensor([PROMPT]), do_sample=True, max_new_tokens=8, **settings | outputs
    )
    for logits, scores in zip(made.logits, made.scores):
        tokens, weights = candidates(logits[0].numpy(), Options().overridden(settings))
        chances = np.bincount(tokens, weights / weights.sum(), CONFIG["vocab_size"])
        np.testing.assert_allclose(chances, scores[0].softmax(0), atol=1e-5)


def test_every_key_of_transformers_is_accounted_for(transformers):
    no_effect = """bos_token_id pad_token_id decoder_start_token_id use_cache cache_config
        max_cache_len renormalize_logits return_dict_in_generate compile_config disable_compile
        continuous_batching_config low_memory prefill_chunk_size transformers_version"""
    for_beams = "early_stopping length_penalty diversity_penalty num_beam_groups"
    for_drafts = """use_mtp prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind
        speculation_type"""
    known = {*module.NAMES, "eos_token_id", *f"{no_effect} {for_beams} {for_drafts}".split()}
    keys = vars(transformers.GenerationConfig()).keys() - known
    assert [k for k in keys if not k.startswith(("_", "output_")) and "assistant" not in k] == []


@pytest.fixture
def with_file(tmp_path):
    """A generator that says "abc", with these entries added to one of its files."""

    def open_generator(entries, name="generation_config.json"):
        write_reciter(tmp_path, [*b"abc"])
        usual = {"eos_token_id": END, "n_positions": 640} if name == "config.json" else {}
        write_json(tmp_path / name, usual | entries)
        return engine.Generator(tmp_path, device="cpu")

    return open_generator


@pytest.mark.parametrize(
    "key, value, off",
    [
        ("num_beams", 4, 1),
        ("num_return_sequences", 2, 1),
        ("guidance_scale", 1.5, 1),
        ("guidance_scale", 0, 1),
        ("penalty_alpha", 0.6, 0),
        ("dola_layers", "high", False),
        ("force_words_ids", [[1]], False),
        ("token_healing", True, False),
        ("watermarking_config", {"bias": 2.0}, False),
        ("watermarking_config", {}, False),
        ("cache_implementation", "quantized", "dynamic"),
    ],
)
def test_what_is_not_implemented_is_refused_until_the_caller_overrides_it(
    with_file, key, value, off
):
    generator = with_file({key: value})
    with pytest.raises(
        engine.UnsupportedError, match=f"generation_config.json: {key}.*{key}={off!r}"
    ):
        generator.complete("x")
    assert "".join(generator.complete("x", **{key: off})) == "abc"
    assert "".join(with_file({key: off}).complete("x")) == "abc"


def test_a_value_that_only_sampling_reads_does_not_stop_greedy_decoding(with_file):
    generator = with_file({"do_sample": True, "top_p": 1.5, "top_k": -1, "unknown": 1})
    for options in {"temperature": 0}, {"do_sample": False}, {"top_p": 0}:
        assert "".join(generator.complete("x", **options)) == "abc"
    with pytest.raises(engine.ModelError, match="top_p: expected"):
        generator.complete("x")


def test_which_file_wins(with_file):
    assert "".join(with_file({"max_length": 3}, "config.json").complete("x")) == "ab"
    assert (
        "".join(with_file({"max_length": 3}, "config.json").complete("x", max_new_tokens=9))
        == "abc"
    )
    with pytest.raises(engine.InputError, match="3 tokens, and max_length"):
        with_file({"max_length": 3}, "config.json").complete("xyz")
    with_file({"use_cache": True})
    assert "".join(with_file({"max_length": 3}, "config.json").complete("x")) == "abc"
    search = {"do_sample": True, "random_seed": 7, "min_length": 20, "max_length": 20}
    generator = with_file({"search": search}, "genai_config.json")
    assert (
        len(tokens := list(generator.tokens([0]))) == 19 and list(generator.tokens([0])) == tokens
    )


def test_max_time(with_file):
    reply = with_file({"max_time": 0}).complete("x")
    assert ("".join(reply), reply.outcome.stop_reason) == ("a", "max_time")
