"""Columns of words: an axis's labels, and a text covariate's categories."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from data_modules.table.options import MAX_WORDS, Options
from data_modules.table.part import GUARD, Part, brief, refuse
from td_core.data.table import natural_key

_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?:?", re.IGNORECASE)
_NO_WORD = ("", "NA", "NaN", "nan", "N/A", "#N/A", "NULL", "null")


def distinct(parts: Sequence[Part], column: str) -> tuple[pa.Array, np.ndarray]:
    """A column's distinct texts, "" for empty, and each row's position among them."""
    text = pa.chunked_array([part.text(column) for part in parts])
    encoded = text.fill_null("").dictionary_encode().combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def read_axis(
    parts: Sequence[Part], column: str, options: Options
) -> tuple[tuple[str, ...], np.ndarray]:
    """An axis's labels in their order, and each row's position on it."""
    words, codes = _words(parts, column)
    for i, word in enumerate(words):
        if not word:
            problem = "the label is empty. Fill it in, or remove the row."
        elif _TOTAL.fullmatch(word) and column not in options.order:
            problem = (
                f"{word!r} looks like the sum of other rows. Remove the row or, if that is a real "
                "label, list the axis's labels in `order`."
            )
        else:
            continue
        raise refuse(parts, int(np.argmax(codes == i)), column, problem)
    return _ordered(parts, column, words, codes, options)


def read_categories(
    parts: Sequence[Part], column: str, options: Options
) -> tuple[tuple[str, ...], np.ndarray]:
    """A text covariate's words in their order, and each row's index as a float, or NaN."""
    words, codes = _words(parts, column)
    if len(words) > MAX_WORDS:
        raise ValueError(
            f"{parts[0].name}, column {column!r}: it has {len(words):,} different texts, and a "
            f"covariate can have {MAX_WORDS:,}. Group them, or leave the column out."
        )
    kept = options.order.get(column, ())
    words = ["" if word in _NO_WORD and word not in kept else word for word in words]
    categories, index = _ordered(parts, column, words, codes, options)
    return categories, np.where(index < 0, np.nan, index).astype(np.float32)


def _words(parts: Sequence[Part], column: str) -> tuple[list[str], np.ndarray]:
    texts, codes = distinct(parts, column)
    # Two encodings of one accent, or of one space, look alike to whoever typed them.
    words = (unicodedata.normalize("NFC", t).replace("\u00a0", " ") for t in texts.to_pylist())
    return [GUARD.sub("", word) for word in words], codes


def _ordered(
    parts: Sequence[Part], column: str, words: list[str], codes: np.ndarray, options: Options
) -> tuple[tuple[str, ...], np.ndarray]:
    """The labels, and each row's position among them, which is -1 for the empty word."""
    labels = options.order.get(column) or tuple(sorted(set(words) - {""}, key=natural_key))
    position = {label: i for i, label in enumerate(labels)} | {"": -1}
    for i, word in enumerate(words):
        if word not in position:
            problem = f"`order` lacks the label {brief(word)}. Add it there, in quotes."
            raise refuse(parts, int(np.argmax(codes == i)), column, problem)
    return labels, np.array([position[word] for word in words], np.int32)[codes]
