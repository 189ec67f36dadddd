"""Jinja as transformers sets it up, with every operation limited and its characters tracked.

Jinja's sandbox has hooks for calls, operators and subscripts. `_Instrumenter` rewrites the syntax
tree so that literals, output, loops, slices and comparisons pass through filters of ours too.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from copy import copy
from datetime import datetime
from functools import cache, partial
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, meta, nodes, pass_context
from jinja2.ext import Extension
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from engine.errors import InputError
from engine.generation.jinja import taint
from engine.generation.jinja.limits import ITEM, Budget, LimitError, parse_within_limits

_MOST_ARGUMENTS = 1000
#: The filters that hand items on without looking into them, and the tests that look at a type.
_SHALLOW_FILTERS = frozenset(
    {"length", "count", "default", "d", "first", "last", "list", "items", "random"}
    | {"map", "select", "reject", "selectattr", "rejectattr"}
)
#: Those that take `attribute=` and compare or add what it leads to.
_KEYED_FILTERS = frozenset({"sort", "groupby", "unique", "min", "max", "sum"})
_ITERATING_FILTERS = _KEYED_FILTERS | {"list", "batch", "slice"}
_TYPE_TESTS = frozenset(
    {"defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number"}
    | {"string", "mapping", "sequence", "iterable", "callable", "sameas", "escaped"}
)
#: For `taint.traced`: all characters; and those outside the fields of a format string.
_ALL = re.compile("(.+)", re.DOTALL)
_OUTSIDE_FIELDS = {
    "format": re.compile(r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*\}|([^{}]+)"),
    "%": re.compile(r"%(?:\([^()]*\))?[^a-zA-Z%]*[hlL]?.|([^%]+)"),
}
#: A field that makes a character of a number, which may be a byte of a message.
_CHARACTER = re.compile(r"[%)][-#0-9 +.*]*[hlL]?c|c\}")

_budget: ContextVar[Budget] = ContextVar("budget")


class Template:
    """`tokens` matches, as its group 1, the spellings whose origin matters. Threads may share."""

    def __init__(self, source: str, tokens: re.Pattern[str]) -> None:
        sandbox = _Sandbox(tokens)
        tree = _Instrumenter().visit(parse_within_limits(sandbox, source)).set_environment(sandbox)
        self._compiled = sandbox.from_string(tree)
        #: The names that it reads from its caller.
        self.variables = meta.find_undeclared_variables(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """Strings in `variables` are not trusted, unless `taint.trusted` made them."""
        token = _budget.set(budget := Budget(variables))
        try:
            text = self._compiled.render(variables)
        finally:
            _budget.reset(token)
        budget.allow(len(text.encode(errors="replace")))  # Each byte may become a token.
        return text


class _GenerationTag(Extension):
    """It only marks the assistant's words, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Instrumenter(NodeTransformer):
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        has_constant = any(isinstance(each, nodes.Const) for each in _compared(node))
        self.generic_visit(node)
        match node:
            case nodes.Compare(ops=[_]) if has_constant:  # This looks at no nested value.
                return _hook("(tick)", node)
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return _hook("(literal)", nodes.Const(text))
            case nodes.Const(value=int()) | nodes.List() | nodes.Tuple(ctx="load"):
                return _hook("(keep)", node)
            case nodes.Dict():
                for pair in node.items:
                    pair.key = _hook("(measure)", pair.key)
                return _hook("(keep)", node)
            case nodes.Output():
                node.nodes = [_hook("string", child) for child in node.nodes]
            case nodes.Concat():
                return _hook("join", nodes.List(node.nodes))
            case nodes.Getitem(arg=nodes.Slice(start=start, stop=stop, step=step)):
                bounds = (bound or nodes.Const(None) for bound in (start, stop, step))
                return _hook("(slice)", node.node, *bounds)
            case nodes.Compare():
                node.expr = _hook("(measure)", node.expr)
                for operand in node.ops:
                    operand.expr = _hook("(measure)", operand.expr)
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_hook("(tick)", nodes.Const(None))))
                node.test = node.test and _hook("(tick)", node.test)
            case nodes.EvalContextModifier():
                raise TemplateSyntaxError("the tag autoescape is not supported", node.lineno)
        return node


def _compared(node: nodes.Node) -> list[nodes.Expr]:
    return [node.expr, node.ops[0].expr] if isinstance(node, nodes.Compare) else []


def _hook(name: str, value: Any, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(args), [], None, None, lineno=value.lineno or 1)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self, tokens: re.Pattern[str]) -> None:
        extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions
        )
        self._tokens = tokens
        del self.globals["lipsum"]
        self.globals |= {
            "namespace": _Namespace,
            "raise_exception": _refuse,
            "strftime_now": _strftime_now,
        }
        self.filters["tojson"] = _to_json
        for table, names in (
            (self.filters, {*self.filters}),
            (self.tests, {*self.tests} - _TYPE_TESTS),
        ):
            table |= {
                name: pass_context(partial(self._filter, name, table[name])) for name in names
            }
        own: dict[str, Callable[..., Any]] = {
            "(literal)": cache(taint.trusted),
            "(keep)": lambda value: _budget.get().keep(value),
            "(tick)": _ticked,
            "(measure)": _measured,
            "(slice)": _slice,
            "string": self._text,
            "join": self._join_filter,
            "replace": self._replace_filter,
            "trim": lambda x, chars=None: self._method(self._text(x), "strip", chars),
            "format": lambda x, /, *a, **k: self._operator("%", self._text(x), k or a),
        }
        self.filters |= {name: _unfolded(function) for name, function in own.items()}

    def concat(self, parts: Iterable[Any], separator: str = "") -> str:
        budget, texts, size = _budget.get(), [], 0
        for part in parts:
            texts.append(text := part if isinstance(part, str) else self._text(part))
            budget.allow(size := size + (len(text) + len(separator) or 1))
        return budget.keep(taint.join(separator, texts))

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, taint.Tracked) and isinstance(argument, int) and obj[argument:][:1]:
            return taint.subscript(obj, argument)
        return super().getitem(obj, _measured(argument))

    def wrap_str_format(self, value: Any) -> None:
        """`call` confines `str.format`."""

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return self._operator(operator, left, right)

    def _operator(self, operator: str, left: Any, right: Any) -> Any:
        is_plain = not isinstance(left, Markup) and not isinstance(right, Markup)
        if operator == "+" and is_plain and isinstance(left, str) and isinstance(right, str):
            return _budget.get().keep(taint.join("", [left, right]))
        (budget := _budget.get()).check_operator(operator, left, right)
        function = self.binop_table[operator]
        if operator == "*" and (isinstance(left, str) or isinstance(right, str)):
            text, times = (left, right) if isinstance(left, str) else (right, left)
            return budget.keep(taint.repeat(text, times))
        if isinstance(left, list | tuple) or (operator == "*" and isinstance(right, list | tuple)):
            return budget.keep(function(left, right))
        return self._apply(operator, function, [left, right], {})

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        self, budget, call = __self, _budget.get(), partial(super().call, __context)
        budget.tick()
        if len(args) + len(kwargs) > _MOST_ARGUMENTS:
            raise LimitError(f"it makes a call with more than {_MOST_ARGUMENTS:,} arguments")
        if isinstance(__obj, Macro | LoopContext | BlockReference):
            return call(__obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None), kwargs.pop("_block_vars", None)
        owner, name = getattr(__obj, "__self__", None), getattr(__obj, "__name__", "")
        if isinstance(owner, str | bytes | int):
            return self._method(owner, name, *args, **kwargs)
        if isinstance(owner, list | tuple | set) or name == "isdisjoint":
            _measured(owner)
        values = [_measured(_listed(value)) for value in args]
        if __obj is not _Namespace:
            _measured(kwargs)
        return _kept(call(__obj, *values, **kwargs))

    def _method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        values, is_plain = list(map(_listed, args)), type(owner) in (str, taint.Tracked)
        _budget.get().check(name, owner, [*values, *kwargs.values()])
        if isinstance(owner, str) and name in taint.SUBSTRING_METHODS:
            return _kept(taint.substrings(owner, name, *values, **kwargs))
        if is_plain and name == "replace":
            return _kept(taint.replace(owner, *values, **kwargs))
        if is_plain and name == "join":
            return _kept(taint.join(owner, list(*values)))
        if isinstance(owner, str) and name in ("format", "format_map"):
            fields = ((), *values) if name == "format_map" else (values, kwargs)
            _WidthChecker(self).vformat(owner, *fields)

        def method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = getattr(owner, name)
            confined = ImmutableSandboxedEnvironment.wrap_str_format(self, bound)
            return (confined or bound)(*args, **kwargs)

        return self._apply(name.removesuffix("_map"), method, [owner, *values], kwargs)

    def _filter(self, name: str, function: Any, context: Context, /, *args: Any, **kw: Any) -> Any:
        if name in _ITERATING_FILTERS and isinstance(args[0], str):
            _budget.get().allow(ITEM * len(args[0]))
        if name in _SHALLOW_FILTERS:
            if name.startswith(("map", "select", "reject")):
                _measured(args[1:3])  # Among these is the name of a filter or a test.
            result = context.call(function, *_ticked(args), **kw)
            return _kept(result) if name == "list" or isinstance(result, GeneratorType) else result
        values = list(map(_listed, args))
        _budget.get().check(name, values[0], [*values[1:], *kw.values()])
        if name in _KEYED_FILTERS:
            return _kept(function(self._counting_lookups(), *values, **kw))
        return self._apply(name, partial(context.call, function), values, kw)

    def _apply(self, name: str, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Tracks an operation that `taint` has no rule for."""
        result = _kept(function(*args, **kwargs))
        if not isinstance(result, str) and type(result) is not int:
            return result
        spells = name in _OUTSIDE_FIELDS and isinstance(result, str) and _CHARACTER.search(args[0])
        if not spells and taint.is_trusted([args, list(kwargs.values())]):
            return _kept(taint.trusted(result)) if isinstance(result, str) else result
        if not isinstance(result, str):
            return taint.TaintedInt(result)
        if name in taint.CASE_METHODS and isinstance(args[0], str):
            return _kept(taint.recased(args[0], result))
        if not self._tokens.search(result):
            return result

        def again(*values: Any) -> Any:
            return function(*values[:-1], **values[-1])

        attempts = [[self._tokens] * (len(args) + 1)]
        if name in _OUTSIDE_FIELDS:  # A token may be spelt by the format and a value together.
            attempts.insert(0, [_OUTSIDE_FIELDS[name], *[_ALL] * len(args)])
        for patterns in attempts:
            if (found := taint.traced(again, [*args, kwargs], result, patterns)) is not None:
                return _kept(found)
        raise LimitError(f"after {name}, its control tokens cannot be told from a message's text")

    def _text(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        text: str = self._apply("string", str, [_measured(value)], {})
        return text

    def _join_filter(self, value: Any, d: Any = "", attribute: Any = None) -> str:
        items = value if attribute is None else map(make_attrgetter(self, attribute), value)
        return self.concat(items, self._text(d))

    def _replace_filter(self, s: Any, old: Any, new: Any, count: Any = None) -> Any:
        text, old, new = (self.concat([each]) for each in (s, old, new))
        return self._method(text, "replace", old, new, -1 if count is None else count)

    def _counting_lookups(self) -> Any:
        """An environment for the filters that compare what `attribute=` leads to."""
        budget, total = _budget.get(), 0

        def getitem(obj: Any, argument: Any) -> Any:
            nonlocal total
            value = self.getitem(obj, argument)
            budget.allow(total := total + budget.measure(value) + 1)
            return value

        environment: Any = copy(self)
        environment.getitem = getitem
        return environment


class _WidthChecker(SandboxedFormatter):
    """Formats as `str.format` does, but stops before the text grows too long."""

    _size = 0.0

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        self._size += _budget.get().measure(value)
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        self._size += sum(map(float, re.findall(r"\d+", format_spec)))
        _budget.get().allow(self._size)
        return super().format_field(value, format_spec)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds can change after it was measured.


def _unfolded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja folds constants while it compiles, but not through a filter that takes the context."""
    return pass_context(lambda _, /, *args, **kwargs: function(*args, **kwargs))


def _ticked(value: Any) -> Any:
    _budget.get().tick()
    return value


def _measured(value: Any) -> Any:
    """Refuses a value that is too large to compare, hash or print."""
    budget = _budget.get()
    budget.tick()
    budget.measure(value)
    return value


def _kept(value: Any) -> Any:
    """Counts a result. An iterator is run now, so that no chain of them can build up."""
    keep = _budget.get().keep
    if isinstance(value, Iterator) and not isinstance(value, LoopContext):
        return iter(_kept(list(value)))
    for item in value if isinstance(value, list | tuple) else ():
        if not isinstance(item, dict | int):
            keep(item)
    return keep(value)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _slice(value: Any, *bounds: Any) -> Any:
    index = slice(*bounds)
    part = taint.subscript(value, index) if isinstance(value, str) else value[index]
    return _budget.get().keep(part)


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _strftime_now(format: str) -> str:
    _budget.get().allow(2000 * len(format))  # A field may have a width.
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
