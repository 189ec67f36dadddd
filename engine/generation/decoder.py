"""A decoder's inputs, as the exporters name them, and the KV cache of one sequence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from devices.kernel.dtypes import Array
from engine.config import HOST
from engine.errors import ConfigError, InputError, ModelError, UnsupportedError
from engine.frontends.folders import ModelFiles
from engine.generation.sampling import Sampler, sampled_tokens, sampling_inputs
from engine.graph import sampling
from engine.graph.carrying import Carrying, pair
from engine.graph.ports import ROPE_SWITCH
from engine.runtime.compilation.executable import Executable
from engine.runtime.compilation.shape_profile import PREFILL_CHUNK, GeneratorProfile
from engine.runtime.model import Model
from engine.runtime.streams.stream import Stream

#: What an input is for, by its usual name. genai_config.json may give it another.
_ROLES = ("input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep")


def _names_in(files: ModelFiles) -> tuple[dict[str, str] | None, str]:
    """What a stream carries, unless that is the usual, and the output that has the logits."""
    layout = files.genai.section("decoder")
    inputs, outputs = layout.section("inputs"), layout.section("outputs")
    patterns = {
        present.replace("%d", "*"): past.replace("%d", "*")
        for part in ("key_names", "value_names", "names")
        if (present := outputs.get(f"present_{part}", str))
        and (past := inputs.get(f"past_{part}", str))
    }
    return patterns or None, outputs.need("logits", str, "logits")


def purpose_of(
    executable: Executable, files: ModelFiles, context: int | None
) -> GeneratorProfile | None:
    """The steps that a Decoder will take. None if it will refuse the model."""
    carry, logits = _names_in(files)
    main = next((f for f in executable.description.functions if f.name == "main"), None)
    if main is None or all(port.name != logits for port in main.outputs):
        return None
    try:
        pairs = tuple(pair(main, carry).items())
    except ConfigError:
        return None
    chosen = None if executable.config.device == HOST else logits
    return GeneratorProfile(Carrying(pairs, ((logits, 1),), chosen, is_atomic=False), context)


class Decoder:
    """Takes steps on streams of a model. Threads may share it."""

    def __init__(self, model: Model, files: ModelFiles) -> None:
        layout = files.genai.section("decoder")
        inputs = layout.section("inputs")
        self._model, (self._carry, self._logits) = model, _names_in(files)
        self._samples_on_device = model.device != HOST
        #: Past this length a key depends on the length of its prompt, which is then one chunk.
        self.rope_switch = float(
            dict(model.executable.description.properties).get(ROPE_SWITCH, "inf")
        )
        logits = next((port for port in model.outputs if port.name == self._logits), None)
        try:
            if logits is None:
                raise ConfigError(f"it has no output {self._logits!r}")
            stream = self.stream()
        except ConfigError as error:
            cause = str(error).partition(";")[0]
            raise ModelError(f"{files.model} is not a decoder with a cache: {cause}") from None
        roles = {inputs.need(role, str, role): role for role in _ROLES}
        fed = [port for port in stream.inputs if port not in sampling.PORTS]
        if unknown := [port.name for port in fed if port.name not in roles]:
            raise UnsupportedError(f"{files.model} takes {unknown[0]!r}, which no Generator feeds")
        self.ports = {roles[port.name]: port for port in fed}
        if "input_ids" not in self.ports:
            raise UnsupportedError(f"{files.model} takes no input_ids")
        self._result = [port.name for port in stream.outputs].index(self._logits)
        size = logits.shape[-1] if logits.shape else None
        self.vocabulary = size if isinstance(size, int) else files.config.get("vocab_size", int)
        self._idle = [KVCache(self, stream)]

    def stream(self) -> Stream:
        chosen = self._logits if self._samples_on_device else None
        return self._model._stream(self._carry, {self._logits: 1}, chosen)

    def chunk_size(self, cached: int, waiting: int) -> int:
        """How many of the waiting tokens one step of a prefill may take."""
        if "use_cache_branch" in self.ports:  # The branch with a cache has no causal mask.
            return 1 if cached else waiting
        if cached + waiting > self.rope_switch:
            return waiting
        return 1 if (self.ports["input_ids"].shape or ())[1:] == (1,) else PREFILL_CHUNK

    def step(
        self, stream: Stream, ids: Array, mask: Array, samplers: Sequence[Sampler] = ()
    ) -> list[int]:
        """Each sampler's token after its row of `ids`. `mask` covers the cache and `ids`."""
        values = {"input_ids": ids, "attention_mask": mask}
        if "position_ids" in self.ports:
            values["position_ids"] = mask.sum(1, keepdims=True) + np.arange(-ids.shape[1], 0)
        if "use_cache_branch" in self.ports:
            values["use_cache_branch"] = np.array([mask.shape[1] > ids.shape[1]])
        if "num_logits_to_keep" in self.ports:
            values["num_logits_to_keep"] = np.array(1)
        feed = {p.name: values[role].astype(p.dtype, copy=False) for role, p in self.ports.items()}
        if self._samples_on_device:
            feed |= sampling_inputs(samplers, len(ids))
        result = np.asarray(stream.run(feed)[self._result])
        if self._samples_on_device:
            return sampled_tokens(samplers, result)
        return [sampler.choose(logits[-1]) for sampler, logits in zip(samplers, result)]

    @contextmanager
    def kv_cache(self) -> Iterator["KVCache"]:
        """Lends the one that was used last, with its tokens; or if that is in use, a new one."""
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = KVCache(self, self.stream())
        try:
            yield cache
        finally:
            self._idle[:] = [cache]


class KVCache:
    """A stream of one sample, and the tokens that it holds."""

    def __init__(self, decoder: Decoder, stream: Stream) -> None:
        self._decoder, self.stream = decoder, stream
        self.tokens: list[int] = []

    def keep_prefix(self, prompt: Sequence[int]) -> int:
        """Forgets all but what the prompt starts with. Its last token is left, to give logits."""
        most = min(len(self.tokens), len(prompt) - 1)
        if max(len(self.tokens), len(prompt)) > self._decoder.rope_switch:
            most = 0
        shared = next((at for at in range(most) if self.tokens[at] != prompt[at]), most)
        del self.tokens[shared:]
        try:
            self.stream.rewind(shared)
        except InputError:  # Some of its state keeps no history.
            self.tokens.clear()
            self.stream.reset()
        return len(self.tokens)

    def extend(self, tokens: Sequence[int], sampler: Sampler, room: int = 0) -> int:
        """Appends tokens, and chooses the next. `room` is the length to expect."""
        while True:
            if room:
                self.stream.reserve(room)
            chunk = tokens[: self._decoder.chunk_size(len(self.tokens), len(tokens))]
            mask = np.ones((1, len(self.tokens) + len(chunk)), np.int64)
            tokens = tokens[len(chunk) :]
            samplers = [] if tokens else [sampler]
            chosen = self._decoder.step(self.stream, np.array([chunk]), mask, samplers)
            self.tokens += chunk
            if not tokens:
                if room:  # Before a first step there was no buffer to grow.
                    self.stream.reserve(room)
                return chosen[0]
