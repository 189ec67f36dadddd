"""Operators on strings, n-grams and encoded images. All run on the host."""

import io
import re
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np

from devices.kernel.dtypes import BOOL, F32, I64, STRING, U8, Array
from engine import ir
from engine.frontends.onnx.registry import operator
from engine.ir import TensorType, Value

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
#: What RE2, the syntax that ONNX names, spells differently from Python.
_RE2_SPELLINGS = {
    "[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:ascii:]": r"\x00-\x7f",
    "[:blank:]": r"\t ", "[:cntrl:]": r"\x00-\x1f\x7f", "[:digit:]": "0-9", "[:graph:]": "!-~",
    "[:lower:]": "a-z", "[:print:]": " -~", "[:punct:]": r"!-/:-@\[-`{-~", "[:space:]": r"\t-\r ",
    "[:upper:]": "A-Z", "[:word:]": "0-9A-Za-z_", "[:xdigit:]": "0-9A-Fa-f", r"\z": r"\Z",
}  # fmt: skip


def _require_strings(*values: Value) -> None:
    for value in values:
        if value.dtype != STRING:
            raise ir.invalid(f"expected strings, got {value.type}")


@operator("StringConcat", on_host=True)
def string_concat(a: Value, b: Value) -> Value:
    _require_strings(a, b)
    return a + b


@operator("StringSplit", on_host=True)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    _require_strings(x)
    types = [TensorType(STRING, (*x.shape, ir.size())), TensorType(I64, x.shape)]
    return ir.call_host("split_strings", [x], types, delimiter=delimiter, most=maxsplit)


@ir.host_function("split_strings")
def _split_strings(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    if delimiter:
        rows: list[list[str]] = [text.split(delimiter, most) if text else [] for text in x.flat]
    else:
        rows = [text.strip().split(None, most) for text in x.flat]
    return _table(rows, "", x.shape), np.array(list(map(len, rows)), I64).reshape(x.shape)


def _table(rows: list[list[str]], padding: str, shape: tuple[int, ...]) -> Array:
    width = max(map(len, rows), default=0)
    padded = np.array([row + [padding] * (width - len(row)) for row in rows], STRING)
    return padded.reshape(*shape, width)


@operator("Tokenizer", domain="com.microsoft", on_host=True)
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Sequence[Value]:
    """scikit-learn's text vectorisers are exported with this."""
    _require_strings(x)
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ir.invalid("it needs either separators or tokenexp, and a positive mincharnum")
    pattern = "(?s)." if list(separators) == [""] else tokenexp
    return ir.call_host(
        "tokenise",
        [x],
        [TensorType(STRING, (*x.shape, ir.size()))],
        pattern=_translated(pattern),
        separators=() if pattern else tuple(map(_translated, separators)),
        shortest=mincharnum,
        marked=bool(mark),
        padding=pad_value,
    )


@ir.host_function("tokenise")
def _tokenise(
    x: Array, *, pattern: str, separators: Sequence[str], shortest: int, marked: bool, padding: str
) -> Array:
    def between(separator: str, text: str) -> list[str]:
        cuts = [at for match in re.finditer(separator, text, re.ASCII) for at in match.span()]
        return [text[start:end] for start, end in zip([0, *cuts[1::2]], [*cuts[::2], len(text)])]

    def tokens(text: str) -> list[str]:
        found = [m[0] for m in re.finditer(pattern, text, re.ASCII)] if pattern else [text]
        for separator in separators:
            found = [piece for token in found for piece in between(separator, token)]
        return [token for token in found if len(token) >= shortest]

    rows = list(map(tokens, x.flat))
    if marked and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _table(rows, padding, x.shape)


@operator("StringNormalizer", on_host=True)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: tuple[str, ...] = (),
) -> Sequence[Value]:
    """Case follows Unicode's default rules, which a few languages do not."""
    if re.match(r"(tr|az|lt)(?![a-z])", locale.lower()):
        raise ir.unsupported(f"the locale {locale!r} is not implemented")
    _require_strings(x)
    if case_change_action not in ("NONE", "LOWER", "UPPER"):
        raise ir.invalid(f"{case_change_action!r} is not NONE, LOWER or UPPER")
    if x.rank not in (1, 2):
        raise ir.invalid("its input must be a vector or a single row")
    ir.require_same(ir.product(x.shape[:-1]), 1, "the count of rows and 1")
    return ir.call_host(
        "normalise_strings",
        [x],
        [TensorType(STRING, (*x.shape[:-1], ir.size()))],
        case=case_change_action,
        exact=is_case_sensitive,
        stopwords=stopwords,
    )


@ir.host_function("normalise_strings")
def _normalise_strings(x: Array, *, case: str, exact: int, stopwords: Sequence[str]) -> Array:
    stops = {word if exact else word.lower() for word in stopwords}
    words = [word for word in x.flat if (word if exact else word.lower()) not in stops]
    if case != "NONE":
        words = [word.lower() if case == "LOWER" else word.upper() for word in words]
    return np.array(words or [""], STRING).reshape(*x.shape[:-1], -1)


def _translated(pattern: str) -> str:
    translated = re.sub(r"\\.|\[:\w+:\]", lambda m: _RE2_SPELLINGS.get(m[0], m[0]), pattern)
    try:
        re.compile(translated, re.ASCII)
    except re.error as error:
        raise ir.unsupported(f"the pattern {pattern!r} cannot be used: {error}") from None
    return translated


@operator("RegexFullMatch", on_host=True)
def regex_full_match(x: Value, *, pattern: str) -> Sequence[Value]:
    _require_strings(x)
    types = [TensorType(BOOL, x.shape)]
    return ir.call_host("match_strings", [x], types, pattern=_translated(pattern))


@ir.host_function("match_strings")
def _match_strings(x: Array, *, pattern: str) -> Array:
    match = re.compile(pattern, re.ASCII).fullmatch
    return np.array([match(text) is not None for text in x.flat], BOOL).reshape(x.shape)


@operator("TfIdfVectorizer", on_host=True)
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    """The pool becomes a trie in arrays, which a run walks from every token at once."""
    if mode not in ("TF", "IDF", "TFIDF") or x.rank not in (1, 2):
        raise ir.invalid("it needs a mode of TF, IDF or TFIDF, and an input of one or two axes")
    if min(min_gram_length - 1, max_gram_length - min_gram_length, max_skip_count) < 0:
        raise ir.invalid("its lengths of n-grams or its count of skips are out of range")
    pool = np.array(pool_strings, STRING) if x.dtype == STRING else np.array(pool_int64s, I64)
    if not pool.size or min(ngram_indexes) < 0:
        raise ir.invalid(f"it needs a pool for {x.type}, and indexes that are not negative")
    vocabulary, tokens = np.unique(pool, return_inverse=True)
    grams = _grams(tokens.tolist(), ngram_counts, len(ngram_indexes))
    lengths = range(min_gram_length, max_gram_length + 1)
    columns = {gram: column for gram, column in zip(grams, ngram_indexes) if len(gram) in lengths}
    edges, ends = _trie(columns, len(vocabulary))
    width = max(ngram_indexes) + 1
    (counts,) = ir.call_host(
        "count_ngrams",
        [x],
        [TensorType(F32, (*x.shape[:-1], width))],
        vocabulary=vocabulary,
        edges=edges,
        ends=ends,
        skips=max_skip_count,
        width=width,
    )
    counts = ir.minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or not weights:
        return counts
    if len(weights) != len(ngram_indexes):
        raise ir.invalid("the counts of weights and n-grams differ")
    # Exporters and other runtimes order the weights by column, not by place in the pool.
    return counts * ir.constant([*weights, *[1.0] * (width - len(weights))][:width], F32)


def _grams(tokens: list[int], starts: Sequence[int], count: int) -> list[tuple[int, ...]]:
    grams = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(tokens)]), 1):
        if not 0 <= start <= end <= len(tokens) or (end - start) % length:
            raise ir.invalid(f"ngram_counts does not mark out whole {length}-grams in the pool")
        grams += [tuple(tokens[at : at + length]) for at in range(start, end, length)]
    if len(grams) != count:
        raise ir.invalid(f"the pool has {len(grams)} n-grams, and ngram_indexes {count}")
    return grams


def _trie(columns: dict[tuple[int, ...], int], tokens: int) -> tuple[Array, Array]:
    """Sorted keys `parent * tokens + token`, and the column that each ends, or -1.

    Node 0 is the root, and node n + 1 is reached by key n.
    """
    prefixes = {gram[:length] for gram in columns for length in range(1, len(gram) + 1)}
    order = sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
    nodes = {prefix: n for n, prefix in enumerate([(), *order])}
    edges = [nodes[prefix[:-1]] * tokens + prefix[-1] for prefix in order]
    return np.array(edges, I64), np.array([columns.get(prefix, -1) for prefix in order], I64)


def _find(table: Array, keys: Array) -> Array:
    """Each key's position in a sorted table, or -1."""
    first = np.searchsorted(table, keys)
    return np.where(first < np.searchsorted(table, keys, "right"), first, -1)


@ir.host_function("count_ngrams")
def _count_ngrams(
    x: Array, *, vocabulary: Array, edges: Array, ends: Array, skips: int, width: int
) -> Array:
    tokens = _find(vocabulary, np.atleast_2d(x))
    counts, length = np.zeros((len(tokens), width), F32), tokens.shape[1]
    for step in range(1, min(skips + 1, length) + 1):
        row, place = np.nonzero(tokens >= 0)
        node, is_first = np.zeros_like(row), True
        while len(row):
            token = tokens[row, place]
            edge = np.where(token >= 0, _find(edges, node * len(vocabulary) + token), -1)
            row, place, edge = (array[edge >= 0] for array in (row, place, edge))
            if step == 1 or not is_first:  # single tokens have no skips, and count once
                whole = ends[edge] >= 0
                np.add.at(counts, (row[whole], ends[edge][whole]), 1)
            going = place + step < length
            row, place, node, is_first = row[going], place[going] + step, edge[going] + 1, False
    return counts.reshape(*x.shape[:-1], width)


@operator("ImageDecoder", on_host=True)
def image_decoder(x: Value, *, pixel_format: str = "RGB") -> Sequence[Value]:
    if pixel_format not in ("RGB", "BGR", "Grayscale") or (x.dtype, x.rank) != (U8, 1):
        raise ir.invalid("it needs a vector of bytes, and a format of RGB, BGR or Grayscale")
    if not find_spec("PIL"):
        raise ir.unsupported("it needs Pillow: pip install 'tensor-engine[image]'")
    image = TensorType(U8, (ir.size(), ir.size(), 1 if pixel_format == "Grayscale" else 3))
    return ir.call_host("decode_image", [x], [image], pixel_format=pixel_format)


@ir.host_function("decode_image")
def _decode_image(x: Array, *, pixel_format: str) -> Array:
    """As ONNX asks, what cannot be decoded gives an empty image."""
    from PIL import Image

    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(x.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    except (OSError, ValueError, SyntaxError):
        return np.zeros((0, 0, 1 if grey else 3), U8)
    return np.ascontiguousarray(pixels[..., ::-1]) if pixel_format == "BGR" else pixels
