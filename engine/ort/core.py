"""A session's state, and its choice of outputs. It is one attribute, so no subclass clashes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from engine.config import HOST
from engine.errors import InputError
from engine.graph.inputs import unknown_name
from engine.ort.options import RunOptions
from engine.runtime.model import Model

if TYPE_CHECKING:
    from engine.tools.profiler import Profiler

#: For so many choices of outputs a program is compiled. Any further one computes them all.
_MOST_CHOICES = 8


class Core:
    def __init__(self, model: Model, options: dict[str, str], profiler: "Profiler | None") -> None:
        """`options` are the main provider's."""
        self.model, self.options, self.profiler = model, options, profiler
        self._names = tuple(port.name for port in model.outputs)
        self._positions = {name: n for n, name in enumerate(self._names)}
        self._models: dict[tuple[int, ...], Model] = {}
        #: For each list of names: the model that computes them, and where they are in its results.
        self._choices: dict[tuple[str, ...], tuple[Model, list[int]]] = {}

    def invoke(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: RunOptions | None,
        outputs: Sequence[Any] | None = None,
        to_host: bool | None = None,
    ) -> list[Any]:
        """The named outputs, or all. `outputs` has a buffer or None for each name."""
        poll = None if run_options is None else run_options.start()
        model, places = self._choose(names or self._names)
        if outputs is not None:
            buffers = dict(zip(places, outputs))
            count = len(model.outputs) if model is self.model else len(buffers)
            outputs = [buffers.get(place) for place in range(count)]
        if self.profiler is not None:
            results = self.profiler.run(feed, poll=poll, outputs=outputs, to_host=to_host)
        elif outputs is None and (to_host or (model.device == HOST and not model.config.placement)):
            results = model.run(feed, poll=poll, to_host=True)
        else:
            results = model.invoke("main", feed, poll=poll, outputs=outputs, to_host=to_host)
        return [results[place] for place in places]

    def _choose(self, names: Sequence[str]) -> tuple[Model, list[int]]:
        if type(names) is str:
            raise InputError(f"output_names must be a list, such as [{names!r}]")
        if (known := self._choices.get(tuple(names))) is not None:
            return known
        try:
            positions = [self._positions[name] for name in names]
        except KeyError as error:
            raise InputError(unknown_name("output", error.args[0], self.model.outputs)) from None
        wanted, choice = tuple(sorted(set(positions))), (self.model, positions)
        has_room = wanted in self._models or len(self._models) < _MOST_CHOICES
        if len(wanted) < len(self._positions) and has_room and self.profiler is None:
            narrowed = self._models.setdefault(wanted, self.model._with_outputs(wanted))
            choice = narrowed, list(map(wanted.index, positions))
        if len(self._choices) < _MOST_CHOICES**2:
            self._choices[tuple(names)] = choice
        return choice
