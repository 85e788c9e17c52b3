"""Categories and free text in ONNX, parsed as `tables.cells` and `TextColumn` parse them.

ONNX's case folding depends on the locales that are installed at inference time. To avoid it, a
category is matched by a regular expression of all its spellings, and a text is split into code
points.
"""

import collections
import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable

import numpy as np

from widemargin.formats.exporters.onnx_nodes import DOUBLE, Graph
from widemargin.tables.cells import MISSING_MARKERS, normalize_cell_name

# No higher code point is changed by case folding or Unicode normalization.
_MAX_FOLDED_CODE_POINT = 0x2FFFF
# RE2 fails to compile much longer patterns. A run of characters that ligatures can spell, such as
# "...", has a pattern of cubic length.
MAX_PATTERN_LENGTH = 500_000
# Special code points: a word separator, a character outside the vocabulary, and padding.
_SEPARATOR, _UNKNOWN, _PADDING = ord(" "), sys.maxunicode + 1, -1


def _build_character_class(characters: Iterable[str]) -> str:
    """Return an RE2 character class, with a range for each run of consecutive code points."""
    codes = sorted(map(ord, characters))
    groups = itertools.groupby(enumerate(codes), lambda item: item[1] - item[0])
    runs = ([code for _, code in group] for _, group in groups)
    ranges = (dict.fromkeys([run[0], run[-1]]) for run in runs)
    return "[" + "".join("-".join(f"\\x{{{code:X}}}" for code in ends) for ends in ranges) + "]"


@functools.cache
def _translate_character_class(python_class: str) -> str:
    """Python's character classes cover Unicode, but RE2's of the same name cover only ASCII."""
    all_characters = "".join(map(chr, range(sys.maxunicode + 1)))
    return _build_character_class(re.findall(python_class, all_characters))


def add_is_missing(op: Graph, strings: str) -> str:
    spellings = "|".join(
        "".join(_build_character_class({letter, letter.upper()}) for letter in spelling)
        for spelling in sorted(MISSING_MARKERS)
    )
    space = _translate_character_class(r"\s")
    return op("RegexFullMatch", strings, pattern=f"{space}*(?:{spellings}){space}*")


def add_pattern_matches(op: Graph, strings: str, patterns: Iterable[str]) -> str:
    matches = (op("RegexFullMatch", strings, pattern=pattern) for pattern in patterns)
    return op("Concat", *matches, axis=1)


def build_verbatim_pattern(name: str) -> str:
    space = _translate_character_class(r"\s")
    return f"{space}*{''.join(map(_build_character_class, name))}{space}*"


def add_plain_numbers(op: Graph, strings: str) -> str:
    """Convert plain numbers to float64, and texts to NaN.

    The graph cannot parse a formatted number, such as "$1,200", so one makes it fail at run time.
    """
    plain = r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
    sign = r"[\pZ\s\p{Sc}\p{Pd}\x{2212}()+%]*"
    digits = r"[.,]?\pN[\pN\pZ\s.,'\x{2019}]*([eE][-+]?\d+)?"
    formatted = rf"{sign}({digits}|\p{{Sc}}|(?i:true|false)){sign}"
    is_formatted = op("RegexFullMatch", strings, pattern=formatted)
    others = op("Where", is_formatted, np.array("formatted", object), np.array("nan", object))
    is_plain = op("RegexFullMatch", strings, pattern=plain)
    return op("Cast", op("Where", is_plain, strings, others), to=DOUBLE)


class CategoryPatternBuilder:
    """Builds a regular expression for all the cells that `CategoryColumn` maps to given names."""

    def __init__(self, folds_case_only: bool) -> None:
        self._folds_case_only = folds_case_only
        self._variants = _group_characters_by_folded_form(folds_case_only)

    def build_pattern(self, names: Iterable[str]) -> str:
        space = _translate_character_class(r"\s")
        return f"{space}*(?:{'|'.join(map(self._build_name_pattern, names))}){space}*"

    def _build_name_pattern(self, name: str) -> str:
        if re.fullmatch(r"-?\d+(\.\d+)?", name, re.ASCII):
            alternatives = [_build_number_pattern(name), self._build_text_pattern(name)]
            percentage = f"{100 * float(name):.12g}"
            if "e" not in percentage and normalize_cell_name(f"{percentage}%") == name:
                alternatives.append(_build_number_pattern(percentage) + " ?%")
            return "|".join(alternatives)
        pattern = self._build_text_pattern(_fold_text(name, self._folds_case_only))
        if self._folds_case_only or name.endswith("."):
            return pattern
        return f"{pattern}{_build_character_class(['.', *self._variants['.']])}*"

    def _build_text_pattern(self, text: str) -> str:
        """Match each string that folds to `text`. A character can fold to several: "ß" to "ss"."""
        if text == " " and not self._folds_case_only:
            return _translate_character_class(r"\s") + "+"
        if len(text) < 2:
            return _build_character_class([text, *self._variants.get(text, ())]) if text else ""
        split = min(
            range(1, len(text)),
            key=lambda index: (bool(self._find_spans(text, index)), abs(2 * index - len(text))),
        )
        build_pattern = self._build_text_pattern
        alternatives = [build_pattern(text[:split]) + build_pattern(text[split:])]
        for start, stop in self._find_spans(text, split):
            character = _build_character_class(self._variants[text[start:stop]])
            alternatives.append(
                build_pattern(text[:start]) + character + build_pattern(text[stop:])
            )
        if len(pattern := "|".join(alternatives)) > MAX_PATTERN_LENGTH:
            raise ValueError(
                f"the part {text!r} of a category has too many Unicode spellings. Declare the "
                'column as a "category" in columns, which takes it verbatim, and fit again.'
            )
        return f"(?:{pattern})" if len(alternatives) > 1 else pattern

    def _find_spans(self, text: str, split: int) -> list[tuple[int, int]]:
        """Return the spans across the index `split` that are the folded form of one character.

        Only the symbols for entire words fold to more than four characters.
        """
        spans = itertools.product(range(max(0, split - 3), split), range(split + 1, split + 4))
        return [
            (start, stop)
            for start, stop in spans
            if stop <= len(text) and text[start:stop] in self._variants
        ]


def _build_number_pattern(number: str) -> str:
    """Match `number` with optional zero padding, thousands separators and a currency symbol."""
    integer, _, fraction = number.removeprefix("-").partition(".")
    groups = "[, ']?".join(f"{int(integer):,}".split(",")) if int(integer) or not fraction else ""
    sign = "-" if number[0] == "-" else "[+]?"
    decimals = f"\\.{fraction}0*" if fraction else r"(?:\.0*)?"
    return f"{sign}(?:[$€£¥] *)?0*{groups}{decimals}(?: *[$€£¥])?"


def _fold_text(text: str, folds_case_only: bool) -> str:
    """Case-fold and decompose `text`, so that the result concatenates its folded characters."""
    decomposed = unicodedata.normalize("NFD" if folds_case_only else "NFKD", text)
    return unicodedata.normalize("NFD", decomposed.casefold())


@functools.cache
def _group_characters_by_folded_form(folds_case_only: bool) -> dict[str, list[str]]:
    variants = collections.defaultdict(list)
    for character in map(chr, range(_MAX_FOLDED_CODE_POINT + 1)):
        if (folded := _fold_text(character, folds_case_only)) != character:
            variants[folded].append(character)
    return dict(variants)


def add_term_counts(op: Graph, text: str, vocabulary: list[str], is_by_word: bool) -> str:
    """Count each term in one text as an n-gram of code points. The result has shape (1, terms)."""
    separator, alphabet = np.int64(_SEPARATOR), set("".join(vocabulary))
    codes = _add_code_points(op, text, alphabet, r"\W" if is_by_word else r"\s")
    if is_by_word:  # a token needs at least two characters
        codes = op("Where", op("And", *_add_separator_masks(op, codes)), separator, codes)
    is_repeated = op("And", _add_separator_masks(op, codes)[0], op("Equal", codes, separator))
    codes = op("Concat", [_SEPARATOR], op("Compress", codes, op("Not", is_repeated)), axis=0)
    terms = [f" {word} " for word in vocabulary] if is_by_word else vocabulary
    lengths = np.array([len(term) for term in terms])
    order, n_codes = np.argsort(lengths, kind="stable"), np.bincount(lengths, lengths).astype(int)
    counts = op(
        "TfIdfVectorizer",
        op("Reshape", codes, [1, -1]),
        mode="TF",
        min_gram_length=1,
        max_gram_length=int(lengths.max()),
        max_skip_count=0,
        pool_int64s=[ord(character) for index in order for character in terms[index]],
        ngram_counts=n_codes.cumsum()[:-1].tolist(),
        ngram_indexes=order.tolist(),
    )
    counts = op("Cast", counts, to=DOUBLE)
    if " " in terms:  # scikit-learn pads each word on both sides, so inner spaces count twice
        counts = op("Add", counts, op("Mul", op("Sub", counts, 2.0), np.equal(terms, " ") * 1.0))
    return op("Where", add_is_missing(op, text), 0.0, counts)


def _add_code_points(op: Graph, text: str, alphabet: set[str], separator_class: str) -> str:
    """Return the code points of `text` in lowercase, followed by a separator."""
    keys = [
        character
        for character in map(chr, range(_MAX_FOLDED_CODE_POINT + 1))
        if character.lower() in alphabet or len(character.lower()) > 1
    ]
    keys += sorted(character for character in alphabet if ord(character) > _MAX_FOLDED_CODE_POINT)
    lowercase_codes = [
        [_SEPARATOR if re.match(separator_class, char) else ord(char) for char in key.lower()]
        for key in keys
    ]
    # A row has two code points, because the lowercase form of "İ" has two.
    table = np.array(
        [[*codes, _PADDING][:2] for codes in ([_SEPARATOR], [_UNKNOWN], *lowercase_codes)], np.int64
    )
    text = op("Reshape", op("StringConcat", text, np.array(" ", object)), [1])
    tokenizer = {"separators": [""], "mark": 0, "mincharnum": 1, "pad_value": " "}
    characters = op("Reshape", op("Tokenizer", text, domain="com.microsoft", **tokenizer), [-1])
    lookup = {"keys_strings": keys, "values_int64s": range(2, len(table)), "default_int64": 1}
    row_indices = op("LabelEncoder", characters, domain="ai.onnx.ml", **lookup)
    pattern = _translate_character_class(separator_class)
    is_separator = op("RegexFullMatch", characters, pattern=pattern)
    row_indices = op("Where", is_separator, np.int64(0), row_indices)
    codes = op("Reshape", op("Gather", table, row_indices), [-1])
    return op("Compress", codes, op("Not", op("Equal", codes, np.int64(_PADDING))))


def _add_separator_masks(op: Graph, codes: str) -> tuple[str, str]:
    """Return whether a separator precedes each code point, and whether one follows it."""
    padded = op("Concat", [_SEPARATOR], codes, [_SEPARATOR], axis=0)
    is_separator = op("Equal", padded, np.int64(_SEPARATOR))
    return op("Slice", is_separator, [0], [-2]), op("Slice", is_separator, [2], [sys.maxsize])
