from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from widemargin.formats.readers.libsvm_data import parse_libsvm

FLOATS = st.floats(allow_nan=False, allow_infinity=False).filter(lambda x: abs(x) < 1e300)
NUMBER_FORMATS = st.sampled_from(["{!r}", "{:.6g}", "{:+.3E}", "{:.20f}"])
FRAGMENTS = st.sampled_from([*"0129:: .-+e#\n\r\tx\0é", "1:1", " 2:3.5", "99999999999"])


@given(st.lists(st.tuples(FLOATS, NUMBER_FORMATS), min_size=1))
def test_numbers_are_correctly_rounded(values_and_formats):
    tokens = [number_format.format(value) for value, number_format in values_and_formats]
    pairs = " ".join(f"{index + 1}:{token}" for index, token in enumerate(tokens))
    X, y = parse_libsvm(f"{tokens[0]}\t{pairs} # note\r\n".encode(), Path("data"))
    assert X.data.tolist() == list(map(float, tokens)) and y[0] == float(tokens[0])


@settings(max_examples=1500)
@given(st.lists(FRAGMENTS, max_size=25))
def test_fuzzed_text_is_rejected_or_matches_a_python_parser(fragments):
    text = "".join(fragments)
    try:
        X, _ = parse_libsvm(text.encode(), Path("data"))
    except ValueError as error:
        assert str(error).startswith("data, line ")
        return
    lines = (line.split("#")[0].replace("\0", " ") for line in text.splitlines())
    pairs = [token.split(":") for line in lines for token in line.split() if ":" in token]
    expected = [(int(index), float(value)) for index, value in pairs]
    assert list(zip(X.indices + 1, X.data, strict=True)) == expected
