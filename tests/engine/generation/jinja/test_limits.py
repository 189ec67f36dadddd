"""Templates without end are refused, and long honest chats are not."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from engine.generation.jinja import limits
from engine.generation.jinja.sandbox import Template
from tests.language_models import write_reciter

TOKENS = re.compile("(<end>)")
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) BODY{% endfor %}{% endfor %}"


def doubling(start, step, then="", times=99):
    begin = f"{{% set n = namespace(x={start}) %}}{{% for _ in range({times}) %}}"
    return f"{begin}{{% set n.x = {step} %}}{{% endfor %}}{then}"


ENDLESS = [
    LOOPS.replace("BODY", "%}"),
    LOOPS.replace("BODY", "if false %}"),
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
    "{{ range(99999) | select('in', range(99999) | list) | list | length }}",
]
NESTED = "[n.x, n.x]"
BIG = "{% set s = 'x' * 900000 %}"
TOO_LARGE = [
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% block a %}{{ self.a() }}{% endblock %}",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
    "{{ 1 }}" + "x" * 200_000,
    "{{ 1 }}" * 25000,
    "{{ [" + "1," * 9999 + "]" + " | list" * 150 + " }}",
    f"{{% set {','.join(f'v{n}' for n in range(999))} = x %}}" + "{% if a %}{% endif %}" * 999,
    LOOPS.replace("BODY", "%}" + "x" * 999),
    "{% set s %}" + "{% for a in range(9999) %}" + "x" * 99000 + "{% endfor %}{% endset %}",
    *(doubling("'x'", step) for step in ("n.x + n.x", "n.x ~ n.x", "[n.x, n.x] | join")),
    *(doubling("'xx'", step) for step in ("n.x.replace('x', n.x)", "n.x.join(n.x)")),
    *(doubling("'\"'", step) for step in ("n.x | tojson", "[n.x] | string", "'%s%s' % (n.x, n.x)")),
    doubling("[1]", "n.x + n.x"),
    doubling("3", "n.x * n.x"),
    *(
        doubling("[1]", NESTED, f"{{{{ {use} }}}}")
        for use in (
            "n.x",
            "n.x | tojson",
            "n.x == n.x[:]",
            "n.x is eq n.x[:]",
            "[n.x[:]].count(n.x)",
            "'{0.x}'.format(n)",
            "[n, n] | sort(attribute='x')",
            "[n] | join(attribute='x')",
            "raise_exception(n.x)",
        )
    ),
    *(doubling("(1,)", "(n.x, n.x)", use) for use in ("{{ {n.x: 1} }}", "{{ {}[n.x] }}")),
    doubling("(1,)", "(n.x,)", "{{ {n.x: 1} }}", times=5000),
    BIG + doubling("[]", "n.x + [s | upper]", times=9999),
    BIG + doubling("[]", "[n.x, s[1:]]", times=9999),
    BIG + "{{ ([s] * 9999) | map('upper') | list | length }}",
    BIG + "{% macro f() %}{{ f(*varargs) }}{% endmacro %}{{ f(*([1] * 900000)) }}",
    *(
        BIG + "{{ " + expression + " }}"
        for expression in (
            "'x' * 10**10",
            "10**10 * [1]",
            "9 ** (9 ** 9)",
            "'x' | center(9999999999)",
            "'x'.ljust(9999999999)",
            "'x'.encode().zfill(9999999999)",
            "'x' | indent(9999999999)",
            "('\\n' * 9999) | indent(s, blank=true)",
            "('\\t' * 9999).expandtabs(999999)",
            "'%9999999999s' % 1",
            "'%.999999999f' | format(1.0)",
            "'%*s' % (9999999999, 1)",
            "('%(a)s' * 9999) % {'a': s}",
            "'%9999999999s' is odd",
            "'{:9999999999}'.format(1)",
            "'{0:{1}{1}}'.format(1, 99999)",
            "('{0}' * 9999).format(s)",
            "[[1]] | tojson(indent=9999999999)",
            "range(9999) | list | tojson(separators=(s, s))",
            "range(9999) | join(s)",
            "s.join(['a'] * 9999)",
            "s | replace('', s)",
            "s.translate({120: s})",
            "[1] | batch(9999999999, 0) | list",
            "[1] | slice(9999999999) | list",
            "1 | round(999999999, 'ceil')",
            "(1).to_bytes(9999999999, 'big')",
            "([[1]] * 20000) | sum(start=[])",
            "s | wordwrap(1)",
            "s.rfind('xy' + s[:400000])",
            "s.encode('punycode')",
            "s | sort",
            "strftime_now('%2000Y' * 99999)",
            "lipsum(999999999)",
        )
    ),
    "{{ 'x' | center(9999999999) }}",
    "{% if ('x' * 9999999999) is string %}{% endif %}",
    "{% autoescape 'x' * 9999999999 %}{% endautoescape %}",
]


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return engine.Generator(write_reciter(tmp_path_factory.mktemp("model"), [*b"ab"]), device="cpu")


def chat(generator, template):
    return "".join(generator.chat([{"role": "user", "content": "Hi"}], chat_template=template))


@pytest.mark.parametrize("template", ENDLESS, ids=lambda text: text[-50:])
def test_a_template_without_end_is_refused_on_any_thread(generator, template, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(engine.ModelError, match="ran for more"):
        pool.submit(chat, generator, template).result()
    assert chat(generator, None) == "ab"


@pytest.mark.parametrize("template", TOO_LARGE, ids=lambda text: text[-50:])
def test_a_template_that_grows_is_refused_before_it_has(generator, template, monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 60)  # So the clock is not what stops it.
    monkeypatch.setattr(
        limits, "SIZE", 1 << (17 if "n.x" in template and BIG not in template else 20)
    )
    reasons = "more than|longer than|at most|recursion|quadratic|'lipsum' is undefined|autoescape"
    tracemalloc.start()
    try:
        with pytest.raises(engine.ModelError, match=reasons) as refusal:
            chat(generator, template)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
    assert "seconds" not in str(refusal.value)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content | trim ~ '<end>' }}"
        "{% if messages | length and messages[0].role == 'x' %}x{% endif %}{% endfor %}",
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set n.text = n.text + m.content + '<end>' %}{% set n.seen = n.seen + [m] %}"
        "{% endfor %}{{ n.text }}",
    ],
    ids=["printed", "appended"],
)
def test_a_long_chat_takes_steps_in_proportion(source, monkeypatch):
    template, ticks, tick = Template(source, TOKENS), [], limits.Budget.tick
    monkeypatch.setattr(limits.Budget, "tick", lambda self: ticks.append(tick(self)))
    counts = []
    for count in 120, 1200:
        ticks.clear()
        messages = [{"role": "user", "content": "x" * 1000}] * count
        assert template.render({"messages": messages}) == ("x" * 1000 + "<end>") * count
        counts.append(len(ticks))
    assert counts[1] <= 10 * counts[0]
