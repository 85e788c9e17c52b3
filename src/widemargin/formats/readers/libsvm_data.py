"""Reading data in LIBSVM format: one row per line, as `label index:value index:value ...`.

SVMlight's `qid:` may follow the label, and is ignored.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit, jit_internal

_SPACE, _NEWLINE, _RETURN, _HASH, _COLON, _PLUS, _MINUS, _POINT, _ZERO, _E = b" \n\r#:+-.0e"
_Q, _I, _D = b"qid"
_BYTE_ORDER_MARK = "\ufeff".encode()
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all exact in float64
MAX_INDEX = 2**31 - 2  # so that the column count fits in int32
MAX_NUMBER_BYTES = 400  # enough to write the largest float64 without an exponent

_OK, _BAD_LABEL, _BAD_PAIR, _BAD_VALUE, _BAD_INDEX, _BAD_ORDER = range(6)
_ERROR_MESSAGES = {
    _BAD_LABEL: "the label {!r} is not a number",
    _BAD_PAIR: "expected index:value, but found {!r}",
    _BAD_VALUE: "the value in {!r} is not a finite number",
    _BAD_INDEX: f"the index in {{!r}} is not from {{first_index}} to {MAX_INDEX}",
    _BAD_ORDER: "indices must increase along a line, but {!r} does not",
}


class _ParserBuffers(NamedTuple):
    numbers: Array  # feature values from the front, and labels from the back
    indices: Array
    indptr: Array
    deferred: Array  # (index in `numbers`, start, stop) of each token that NumPy must convert
    counts: Array  # the numbers of rows, feature values and deferred tokens


def parse_libsvm(
    content: bytes, path: Path, first_line: int = 1, first_index: int = 1
) -> tuple[sparse.csr_array, Array | None]:
    """Return X and the labels: NaN for a line without a label, or None if no line has one.

    The feature `first_index` is column 0. `path` and `first_line` are for error messages.
    """
    content = content.removeprefix(_BYTE_ORDER_MARK) + b"\n"
    text = np.frombuffer(content, np.uint8)
    capacity = len(text) // 2 + 2  # pages that are never written take no memory
    buffers = _ParserBuffers(
        np.empty(capacity),
        np.empty(capacity, np.int32),
        np.zeros(capacity + 1, np.int64),
        np.empty((capacity, 3), np.int64),
        np.zeros(3, np.int64),
    )
    status, error_offset = _parse_lines(text, buffers, _POWERS_OF_TEN, first_index)
    n_rows, n_values, n_deferred = buffers.counts
    for first in range(0, n_deferred if status == _OK else 0, 1 << 16):
        slots, starts, stops = buffers.deferred[first : min(n_deferred, first + (1 << 16))].T
        buffers.numbers[slots] = numbers = _convert_tokens(text, starts, stops)
        if not np.isfinite(numbers).all():
            status, error_offset = _BAD_VALUE, starts[np.isfinite(numbers).argmin()]
            break
    if status != _OK:
        message = _format_error(content, first_line, first_index, status, error_offset)
        raise ValueError(f"{path}, {message}.")
    indices, labels = buffers.indices[:n_values].copy(), buffers.numbers[::-1][:n_rows].copy()
    indptr = buffers.indptr[: n_rows + 1].astype(np.int32 if n_values <= MAX_INDEX else np.int64)
    shape = n_rows, int(indices.max(initial=0)) + 1
    X = sparse.csr_array((buffers.numbers[:n_values].copy(), indices, indptr), shape)
    return X, None if np.isnan(labels).all() else labels


def _convert_tokens(text: Array, starts: Array, stops: Array) -> Array:
    """Convert each `text[start:stop]` to the nearest float64."""
    offsets = starts[:, None] + np.arange((stops - starts).max())
    padded = np.where(offsets < stops[:, None], text.take(offsets, mode="clip"), 0)
    with np.errstate(over="ignore"):
        return padded.view(f"S{padded.shape[1]}").ravel().astype(np.float64)


def _format_error(
    content: bytes, first_line: int, first_index: int, status: int, offset: int
) -> str:
    lines = content[: offset + 1].splitlines()
    token_start = offset + 1 - len(lines[-1].split()[-1])
    token = content[token_start : token_start + 40].split()[0].decode(errors="replace")
    column = len(lines[-1]) - (offset - token_start)
    cause = _ERROR_MESSAGES[status].format(token, first_index=first_index)
    if status == _BAD_LABEL and "," in token:
        cause += ". Rows with several labels (multi-label data) need one model per label"
    return f"line {first_line + len(lines) - 1}, column {column}: {cause}"


@jit
def _parse_lines(
    text: Array, buffers: _ParserBuffers, powers_of_ten: Array, first_index: int
) -> tuple[int, int]:
    """Return a status and the offset of the error, if any. `text` must end with a newline."""
    offset, n_rows, n_values = 0, 0, 0
    next_column = -1  # the lowest column that the current row may still use, or -1 between rows
    while offset < len(text):
        byte, start = text[offset], offset
        if byte == _NEWLINE or byte == _RETURN:  # noqa: SIM109 (a tuple is slower here)
            if next_column >= 0:
                n_rows += 1
                buffers.indptr[n_rows] = n_values
            offset, next_column = offset + 1, -1
        elif byte <= _SPACE:
            offset += 1
        elif byte == _HASH:
            while text[offset] != _NEWLINE and text[offset] != _RETURN:
                offset += 1
        elif next_column <= 0 and _is_query_id(text, offset):
            if next_column < 0:
                buffers.numbers[len(buffers.numbers) - 1 - n_rows] = np.nan
            while text[offset] > _SPACE:
                offset += 1
            next_column = 0
        else:
            index = 0
            while 0 <= text[offset] - _ZERO <= 9:
                index = 10 * index + (text[offset] - _ZERO) if index <= MAX_INDEX else index
                offset += 1
            is_pair = text[offset] == _COLON and offset > start
            label_slot = len(buffers.numbers) - 1 - n_rows
            if next_column < 0:
                buffers.numbers[label_slot] = np.nan
            elif not is_pair:
                return _BAD_PAIR, start
            if is_pair and not first_index <= index <= MAX_INDEX:
                return _BAD_INDEX, start
            if is_pair and index - first_index < next_column:
                return _BAD_ORDER, start
            slot = n_values if is_pair else label_slot
            number_start = offset + 1 if is_pair else start
            offset = _parse_number(text, number_start, buffers, slot, powers_of_ten)
            if offset < 0:
                return _BAD_VALUE if is_pair else _BAD_LABEL, start
            buffers.indices[n_values] = index - first_index
            next_column = index - first_index + 1 if is_pair else 0
            n_values += is_pair
    buffers.counts[0], buffers.counts[1] = n_rows, n_values
    return _OK, 0


@jit_internal
def _is_query_id(text: Array, offset: int) -> bool:
    return (
        text[offset] == _Q
        and text[offset + 1] == _I
        and text[offset + 2] == _D
        and text[offset + 3] == _COLON
    )


@jit_internal
def _parse_number(
    text: Array, start: int, buffers: _ParserBuffers, slot: int, powers_of_ten: Array
) -> int:
    """Parse the number at `start` into `buffers.numbers[slot]`, or defer its conversion.

    Return the offset after the number, or -1 if the token is not a number.
    """
    offset = start + (text[start] == _PLUS or text[start] == _MINUS)
    mantissa, n_digits, exponent, after_point = 0.0, 0, 0, False
    while 0 <= text[offset] - _ZERO <= 9 or (text[offset] == _POINT and not after_point):
        if text[offset] == _POINT:
            after_point = True
        else:
            mantissa, n_digits = 10 * mantissa + (text[offset] - _ZERO), n_digits + 1
            exponent -= after_point
        offset += 1
    if text[offset] | 32 == _E:  # in either letter case
        sign, power = -1 if text[offset + 1] == _MINUS else 1, 0
        offset += 2 if text[offset + 1] == _PLUS or text[offset + 1] == _MINUS else 1
        n_digits *= 0 <= text[offset] - _ZERO <= 9
        while 0 <= text[offset] - _ZERO <= 9:
            power = 10 * power + (text[offset] - _ZERO) if power < 10_000 else power
            offset += 1
        exponent += sign * power
    if (
        not n_digits
        or (text[offset] > _SPACE and text[offset] != _HASH)
        or offset - start > MAX_NUMBER_BYTES
    ):
        return -1
    # If both operands are exact in float64, the one operation gives the correctly rounded value.
    if mantissa < 2.0**53 and abs(exponent) < len(powers_of_ten):
        if exponent > 0:
            value = mantissa * powers_of_ten[exponent]
        else:
            value = mantissa / powers_of_ten[-exponent]
        buffers.numbers[slot] = -value if text[start] == _MINUS else value
    else:
        n = buffers.counts[2]
        buffers.deferred[n, 0], buffers.deferred[n, 1], buffers.deferred[n, 2] = slot, start, offset
        buffers.counts[2] = n + 1
    return offset
