import bz2
import datetime
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from widemargin.formats.readers import arrow_files, data_files, delimited, json_records
from widemargin.formats.readers.data_files import read_all_rows, read_batches
from widemargin.formats.readers.sources import ReadOptions

PLAIN_CSV = "mass,kind,label\n1.5,a b,x\n1234.25,,y\n,c,x\n-2,c,y\n"
EXPECTED_ROWS = [["1.5", "a b"], ["1234.25", ""], ["", "c"], ["-2", "c"]]
TABLE_VARIANTS = {
    "plain": PLAIN_CSV,
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "semicolons": PLAIN_CSV.replace(",", ";"),
    "padded quotes": PLAIN_CSV.replace("a b", '\t"a b" '),
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR line endings": PLAIN_CSV.replace("\n", "\r"),
    "blank rows": "\n" + PLAIN_CSV.replace("x\n", "x\n\n  \n"),
    "title": "Survey of 2024\n\nmade by us, last week\n" + PLAIN_CSV,
    "padded title": "Survey,,\n,,\n" + PLAIN_CSV,
    "separator line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "title of several cells": "Survey,Line B,Draft\n\n" + PLAIN_CSV,
    "comments with three cells": "# a, b, c\n"
    + PLAIN_CSV.replace("label\n", "label\n# d, e, f\n# g,,\n"),
    "letter case": PLAIN_CSV.replace("label", "LABEL"),
    "no final newline": PLAIN_CSV.strip(),
    "header ends in a comma": PLAIN_CSV.replace("label", "label,"),
    "comments": "# by us\n" + PLAIN_CSV.replace("x\n", "x\n# checked, twice\n#end\n", 1),
    "repeated header": PLAIN_CSV.replace("y\n", "y\n\ufeffmass,kind,label\n", 1),
}


def write_and_read(directory, content, name="data.csv", **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_all_rows(directory / name, "label", ReadOptions(**options))


def assert_expected_table(batch):
    assert batch.X.columns.tolist() == ["mass", "kind"]
    assert batch.X.to_numpy().tolist() == EXPECTED_ROWS
    assert batch.y.tolist() == list("xyxy")


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_formatting_variants_give_the_same_table(variant, tmp_path):
    assert_expected_table(write_and_read(tmp_path, TABLE_VARIANTS[variant]))


def make_zip(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, PLAIN_CSV)
    return file.getvalue()


def make_tar(mode):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        (member := tarfile.TarInfo("d/a.csv")).size = len(PLAIN_CSV)
        archive.addfile(member, io.BytesIO(PLAIN_CSV.encode()))
    return file.getvalue()


COMPRESSED_FILES = {
    "a.csv.bz2": bz2.compress(PLAIN_CSV.encode()),
    "a.xz": lzma.compress(PLAIN_CSV.encode()),
    "a.csv.zst": pa.compress(PLAIN_CSV.encode(), "zstd", asbytes=True),
    "a.zip": make_zip("d/a.csv", "__MACOSX/d/._a.csv", "README.txt"),
    "a.tgz": make_tar("w:gz"),
    "a.tar.zst": pa.compress(make_tar("w"), "zstd", asbytes=True),
    "a.csv.gzip": gzip.compress(PLAIN_CSV.encode()),
}


@pytest.mark.parametrize("name", COMPRESSED_FILES)
def test_compressed_files_are_read_unless_truncated(name, tmp_path):
    assert_expected_table(write_and_read(tmp_path, COMPRESSED_FILES[name], name))
    with pytest.raises(ValueError, match="cannot be read"):
        write_and_read(tmp_path, COMPRESSED_FILES[name][:-30], name)


@pytest.mark.parametrize(
    "content",
    ["a,label\n" + "0.5,1\n" * 20_000, "1 1:0.5\n" * 20_000, '{"a": 1}\n' * 20_000],
    ids=len,
)
def test_standard_input_yields_every_row(content, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert read_all_rows(Path("-"), "label", ReadOptions()).X.shape == (20_000, 1)


def test_parquet_directory_preserves_row_order_and_all_columns(tmp_path):
    (directory := tmp_path / "zip=00501").mkdir()
    for name in "_SUCCESS", "_manifest.json":
        (tmp_path / name).touch()
    for n in range(12):
        part = pd.DataFrame({"a": [n], "label": "x"} | ({"b": 0.5} if n == 11 else {}))
        part.to_parquet(directory / f"_{n}.parquet")
    X = read_all_rows(tmp_path, "label", ReadOptions()).X
    assert X["a"].tolist() == list(range(12)) and set(X["zip"]) == {"00501"} and X["b"].count() == 1
    with pytest.raises(ValueError, match=r"only Parquet files; it holds data\.csv"):
        (tmp_path / "data.csv").touch()
        read_all_rows(tmp_path, "label", ReadOptions())


@pytest.mark.parametrize("directory", [".", "table", "table/year=2024"])
def test_delta_lake_table_is_rejected(directory, tmp_path):
    for name in "_delta_log", "year=2024":
        (tmp_path / "table" / name).mkdir(parents=True)
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "table/year=2024/part.parquet")
    with pytest.raises(ValueError, match="Delta Lake"):
        read_all_rows(tmp_path / directory, None, ReadOptions())


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 11, 2), pd.Index([2**60 + 1, 3, 4])])
def test_parquet_keeps_named_index_and_categories_across_batches(index, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "BATCH_ROWS", 2)
    frame = pd.DataFrame({"zone": pd.Categorical([7, 7, 9])}, index)
    assert write_and_read(tmp_path, frame.to_parquet(), "a.parquet").X.shape == (3, 1)
    X = write_and_read(tmp_path, frame.rename_axis("id").to_parquet(), "a.parquet.gzip").X
    assert X["id"].tolist() == index.tolist() and X["zone"].cat.categories.tolist() == [7, 9]


@pytest.mark.parametrize("open_writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_file_and_stream_formats_are_read(open_writer, tmp_path):
    table = pa.table({"day": [datetime.date(2024, 2, 1)], "vector": [[1.5]]})
    with open_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    assert (
        write_and_read(tmp_path, file.getvalue(), "a.arrow").X.to_dict("list") == table.to_pydict()
    )


def test_workbook_cells_keep_their_types_and_hidden_sheets_are_skipped(tmp_path):
    workbook, day = openpyxl.Workbook(), datetime.datetime(2024, 2, 1, 8)
    rows = [[1.234, "007", day, 2**50], ["1,5", "08", day.replace(hour=9), None]]
    for sheet in workbook.active, workbook.create_sheet("lookup"):
        for row in [["mixed", "code", "day", "id"], *rows]:
            sheet.append(row)
    sheet.sheet_state = "veryHidden"
    workbook.save(file := io.BytesIO())
    X = write_and_read(tmp_path, pa.compress(file.getvalue(), "zstd", asbytes=True), "a.xlsx.zst").X
    assert X.to_numpy(object, na_value=None).tolist() == rows
    assert [dtype.kind for dtype in X.dtypes] == list("OOMi")


def test_json_batches_keep_the_columns_of_earlier_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "BLOCK_BYTES", 1)
    (path := tmp_path / "a.jsonl").write_text('{"a": "007", "b": 1.5}\n\n{"b": 2}\n')
    first, second = (batch.X for batch in read_batches(path, None, ReadOptions()))
    assert first.to_numpy().tolist() == [["007", 1.5]] and second["a"].isna().all()


@pytest.mark.parametrize(
    ("content", "expected_names", "expected_row_count"),
    [
        ('"a"\t"label"\n"1"\t0.5\tx\n"2"\t0.7\ty\n', ["unnamed 1", "a"], 2),
        ('"a" "b" "label"\n"Fiat 128" 0.5 1 0\n"Volvo" 0.7 2 1\n', ["unnamed 1", "a", "b"], 2),
        ("a,label\n1,x,\n2,y,\n", ["a", "unnamed 3"], 2),
        (",,,a,label\n1,2,3,4,x\n5,6,7,8,x\n", ["unnamed 1", "unnamed 2", "unnamed 3", "a"], 2),
        ("# a b label\n1 2 0\n3 4 1\n", ["a", "b"], 2),
        ("a b label\n1,5 2,5 0\n3,5 4,5 1\n", ["a", "b"], 2),
        ("a,b,label\n" + "p,q,x\nr,s,y\n" * 40, ["a", "b"], 80),
        ("colour label\n" + "red x\nblue y\n" * 2, ["colour"], 4),
        ("a time label\n1 12:30 0\n2 13:45 1\n", ["a", "time"], 2),
        ("0,1\n0,1\n0,1\n1,0\n", ["0", "1"], 3),
        ("400,402,407,label\n" + "1,2,3,x\n" * 2, ["400", "402", "407"], 2),
        ("land,2019,2020\na,5,6\nb,7,8\n", ["land", "2019", "2020"], 2),
        ("7105,641,8813,label\n" + "1,2,3,x\n" * 2, ["7105", "641", "8813"], 2),
        (
            "text,spam\n" + "".join(f"win a great prize no {n},spam\n" for n in range(4)),
            ["text", "spam"],
            4,
        ),
        ('n,text,label\n1,"Flat 1, Main St\n12, High Road",x\n', ["n", "text"], 1),
        ('a,b,label\n1,"2,x\n3,4,y\n5,6,x\n7,"8,y\n9,0,x\n', ["a", "b"], 5),
        pytest.param('n,t\n1,"' + "so; it; goes\n" * 300 + '"\n2,b\n', ["n", "t"], 2, id="long"),
        ("a,label\n# b,c\n# d,e\n1,x\n", ["a"], 1),
        ("a,label\n#1,x\n,label\n", ["a"], 2),
        ("text\n" + "it is no 1\n" * 6, ["text"], 6),
        ('a, b, label\n1, "p, q" , x\n2, "Hi, you" he said, y\n', ["a", "b"], 2),
        ('text\n""\na\n\ntext\n""\n\n', ["text"], 5),
    ],
)
def test_column_names_and_row_count_are_detected(
    content, expected_names, expected_row_count, tmp_path
):
    X = write_and_read(tmp_path, content, "a.txt").X
    assert (X.columns.tolist(), len(X)) == (expected_names, expected_row_count)


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,a\n4.9,3.0,a\n4.7,3.2,a\n",
        "1,1,1\n1,2,0\n1,3,0\n",
        "red,big,a\nred,big,a2\nred,big,a3\n",
        "id7;1,5;2,5\nid8;0,5;1,5\nid9;2,5;3,5\n",
        "2,5,a\n3,6,a\n1,,\n",
    ],
)
def test_file_without_header_requires_no_header_option(content, tmp_path):
    with pytest.raises(ValueError, match="--no-header"):
        write_and_read(tmp_path, content)
    X = write_and_read(tmp_path, content, header=False).X
    assert (X.columns.tolist(), len(X)) == (["1", "2", "3"], 3)


@pytest.mark.parametrize("values", [["1,5", "2,5"], ["good, very", "so bad", "fine"]])
def test_single_feature_column_is_not_split(values, tmp_path):
    X = write_and_read(tmp_path, "\n".join(["My x", *values]), feature_names=("my x",)).X
    assert X.shape == (len(values), 1)


def test_arff_values_are_unquoted(tmp_path):
    header = "@relation r\n@attribute 'a b' string\n@attribute label {x,y}\n@DATA\n"
    batch = write_and_read(
        tmp_path, header + """'it\\'s 5%, {so}',x % note\n"b, c",?\n""", "a.arff"
    )
    assert batch.X["a b"].tolist() == ["it's 5%, {so}", "b, c"]
    assert batch.y.isna().tolist() == [False, True]


def test_arff_declarations_give_types_and_weights(tmp_path):
    content = """@relation r
        @attribute n numeric % in {0..9}
        @attribute day date "dd/MM/yy 'at' HH"
        @attribute label {'?', NA, 2.10}
        @data
        1.5, '01/02/24 at 09', NA, {2.5}
        {1 ?}, {3}
        ?, ?, 2.10"""
    batch = write_and_read(tmp_path, content, "a.arff")
    np.testing.assert_array_equal(batch.X["n"], [1.5, 0, np.nan])
    assert batch.X["day"].dropna().tolist() == [pd.Timestamp("2024-02-01 09:00")]
    assert batch.y.tolist() == ["NA", "?", "2.10"] and batch.y.dtype == "category"
    assert batch.weights.tolist() == [2.5, 3, 1]


def test_multiline_cells_are_preserved_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    frame = pd.DataFrame({"text": [f'a, "b"\n\nc {n}\nd' for n in range(300)], "label": "x"})
    assert (
        write_and_read(tmp_path, frame.to_csv(index=False)).X["text"].tolist()
        == frame["text"].tolist()
    )


def test_header_option_overrides_detection_unless_contradicted(tmp_path):
    assert write_and_read(tmp_path, "7,3\n1,2\n", header=True).X.columns.tolist() == ["7", "3"]
    with pytest.raises(ValueError, match="starts with a header"):
        write_and_read(tmp_path, "a,b\n1,2\n", header=False)


@pytest.mark.parametrize("block_bytes", [300, 8 << 20])
@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("next_cell", ["plain", '"stray', '"quoted"'])
@pytest.mark.parametrize("names", [["text", "label"], ["label", "n", "text"]], ids=len)
def test_unmatched_quote_is_read_literally(
    names, next_cell, separator, block_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    for index in 0, 210, 297:
        texts = ["word"] * 300
        texts[index], texts[index + 1] = '"open', next_cell
        frame = pd.DataFrame({"text": texts, "n": "1", "label": map(str, range(300))})[names]
        batch = write_and_read(tmp_path, "\n".join(map(separator.join, [names, *frame.to_numpy()])))
        assert batch.y.tolist() == frame["label"].tolist() and batch.X["text"][index] == '"open'


@given(st.lists(st.text('ab1 ,;"#\\\n', max_size=12), min_size=1), st.sampled_from(",;\t"))
def test_text_written_by_pandas_round_trips(tmp_path_factory, texts, separator):
    frame = pd.DataFrame(
        {"n": range(len(texts)), "text": [f"<{text}>" for text in texts], "label": "x"}
    )
    directory, content = tmp_path_factory.mktemp("texts"), frame.to_csv(sep=separator, index=False)
    try:
        batch = write_and_read(directory, content)
    except ValueError as error:  # each line of a cell has as many separators as a row
        assert "two quotes" in str(error) and any(text.count(separator) > 1 for text in texts)
        batch = write_and_read(directory, content, quoting="double")
    assert batch.X["text"].tolist() == frame["text"].tolist()


def test_cells_are_verbatim_and_blank_rows_are_kept(tmp_path):
    batch = write_and_read(tmp_path, 'a,label\n 007 ,NA\n,\n"""q""","Hi, you" he said\n')
    assert batch.X["a"].tolist() == [" 007 ", "", '"q"']
    assert batch.y.tolist() == ["NA", "", '"Hi, you" he said']
    assert batch.find_blank_rows().tolist() == [False, True, False]


SURVEY = "agree,no\ndisagree,yes\n" * 15


@pytest.mark.parametrize(
    ("content", "message", "options", "expected_first_row"),
    [
        ("a,b\nAnswer,Answer\n" + SURVEY, "rows 1-2", {"header_rows": (1, 2)}, ["agree", "no"]),
        ("a,b\n-,kg\n1,2\n3,4\n", "second header", {"header_rows": (1, 1)}, ["-", "kg"]),
        ('a,b\n"a \\"b\\", c",\\N\n', "backslash", {"quoting": "backslash"}, ['a "b", c', "\\N"]),
        ("a,b\nx\\,y,1\nz,2\nw,3\n", "backslash", {"quoting": "backslash"}, ["x,y", "1"]),
        ('a\tb\n"x\tp\ny 2"\tq\n', "two quotes", {"quoting": "none"}, ['"x', "p"]),
        ('a,b\n"x,no\ny",yes\n' + SURVEY, "two quotes", {"quoting": "double"}, ["x,no\ny", "yes"]),
        ("a,b\n# 1,2\n3,4\n5,6\n", "comment or data", {"comments": True}, ["3", "4"]),
        ("a,b\n#1,2\n3,4\n5,6\n", "comment or data", {"comments": False}, ["#1", "2"]),
    ],
)
def test_option_settles_an_ambiguous_file(content, message, options, expected_first_row, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_and_read(tmp_path, content)
    assert write_and_read(tmp_path, content, **options).X.iloc[0].tolist() == expected_first_row


def test_two_stray_quotes_never_lose_rows(tmp_path, rng):
    for _ in range(150):
        columns = {
            "text": [" ".join(rng.choice(list("abcdefgh"), 4)) for _ in range(40)],
            "other": list(map(str, rng.normal(size=40))),
            "label": sorted(rng.choice(["no", "yes", "maybe"], 40, p=[0.5, 0.45, 0.05])),
        }
        names = list(rng.permutation(list(columns)[:: rng.integers(1, 3)]))
        first, last = sorted(rng.choice(40, 2, replace=False))
        columns["text"][first], columns["text"][last] = '"open', 'close"'
        separator, line_end = rng.choice(list(",;\t|")), rng.choice(["\n", "\r\n", "\n\n", "\r"])
        rows = [names, *zip(*map(columns.get, names), strict=True)]
        with pytest.raises(ValueError, match="quote"):
            write_and_read(tmp_path, line_end.join(map(separator.join, rows)))


def test_row_that_starts_with_a_hash_is_data_if_it_fits(tmp_path):
    rows = [f"text {index},{'ab'[index > 900]}" for index in range(1000)]
    rows[950], rows[960] = "# one fan,b", "#tag,b"
    assert len(write_and_read(tmp_path, "\n".join(["text,label", *rows])).X) == 1000


def test_quotes_that_join_lines_of_a_single_column_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="--quoting none"):
        write_and_read(tmp_path, 'text\n"so good\nfine\n6 feet 2"\n')


def test_libsvm_first_index_comes_from_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "LIBSVM_BLOCK_BYTES", 1)

    def read_first_row(last_line):
        (path := tmp_path / "a").write_text("1 1:5\n" * 20 + last_line)
        batches = list(read_batches(path, None, ReadOptions(feature_count=3)))
        assert len(batches) == 21
        return batches[0].X.toarray().tolist()

    assert read_first_row("1 0:1") == [[0, 5]] and read_first_row("1 3:1") == [[5]]
    with pytest.raises(ValueError, match="--first-index"):
        read_first_row("1 2:1")


def test_libsvm_feature_indices_are_consistent_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "LIBSVM_BLOCK_BYTES", 1)
    batch = write_and_read(tmp_path, "1 qid:3 1:5\n2 qid:3\n3 qid:4 0:7 2:9\n", "a")
    assert batch.X.toarray().tolist() == [[0, 5, 0], [0, 0, 0], [7, 0, 9]]
    assert batch.first_index == 0 and batch.y.tolist() == [1, 2, 3]
    first_batch = next(read_batches(tmp_path / "a", None, ReadOptions(first_index=0)))
    assert first_batch.X.toarray().tolist() == [[0, 5]]
    with pytest.raises(ValueError, match="has a feature 0"):
        list(read_batches(tmp_path / "a", None, ReadOptions(first_index=1)))


def test_gzip_utf16_and_compressed_parquet_give_the_same_table(tmp_path):
    assert_expected_table(
        write_and_read(tmp_path, gzip.compress(PLAIN_CSV.encode()), "DATA.CSV.GZ")
    )
    assert_expected_table(write_and_read(tmp_path, PLAIN_CSV.encode("utf-16"), encoding="utf-16"))
    frame = pd.DataFrame(EXPECTED_ROWS, columns=["mass", "kind"]).assign(label=list("xyxy"))
    content = pa.compress(frame.to_parquet(), "zstd", asbytes=True)
    assert_expected_table(write_and_read(tmp_path, content, "a.parquet.zst"))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        ("a,label\n", "a.csv", "no rows"),
        ("1,2\n3,4\n", "a.csv", "no header"),
        ("a,a,label\n1,2,3\n", "a.csv", "more than one column is called 'a'"),
        (PLAIN_CSV + "1,2\n", "a.csv", "line 6: expected 3 cells, but found 2"),
        ("kind,label\na,1\nb,2\nTotal,3\n", "a.csv", "last row is a total"),
        ("é,label\n1,x\n".encode("latin-1"), "a.csv", "--encoding"),
        (PLAIN_CSV, "a.parquet", "cannot be read"),
        (PLAIN_CSV, "a.xlsx", "not a readable workbook"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-9], "a.csv.gz", "cannot be read"),
        ("1 1:2\n\n1 1:2 3:x\n", "a", "line 3, column 7: the value in '3:x'"),
        ("1 2:1 1:1\n", "a", "line 1, column 7: indices must increase"),
        ("1 9999999999:1\n", "a", "is not from 0 to"),
        ("1 1:1\none 1:1\n", "a", "line 2, column 1: the label 'one'"),
        ("a,b,label\nmm,g,\n1,2,x\n3,4,y\n", "a.csv", "units or names such as 'mm'"),
        ("1,3 1:1\n", "a", "multi-label"),
        (make_zip("a.csv", "b.csv"), "a.zip", "holds 2 files"),
        ("<a/>", "a.xml", "xml files are not supported"),
        ('{"a": 1}\n\n{"a": }', "a.jsonl", "line 3, column 7"),
        ("[1]", "a.json", "must be a JSON object"),
        ("@relation r\n@attribute a {x}\n@data\ny\n", "a", "'y' is not one of its values"),
        ("@relation r\n@attribute a real\n@data\ny\n", "a", "'a' is declared as real"),
        ("@relation r\n@attribute a relational\n", "a", "line 2: .* 'relational'"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0), "a.csv", "compressed or binary"),
        (PLAIN_CSV, "a.csv.bz2", "cannot be read"),
        (PLAIN_CSV + "#5,2\n", "a.csv", "line 6: expected 3 cells"),
        (PLAIN_CSV + '1,"a,b,x\n2,c,y\n', "a.csv", "line 6: .* Is a quote not closed"),
        (PLAIN_CSV + '1,"a,x\n2,c,y\n3,5",x\n', "a.csv", "two quotes join 3 rows"),
        (PLAIN_CSV + "1,a,x,\n", "a.csv", "line 6: expected 3 cells, but found 4"),
        ("x\n1,5\n2,5\n", "a.csv", "header has 1 cells, but the rows have 2"),
        ("a,label\n1.5,2,x\n2.5,3,y\n", "a.csv", "header has 2 cells, but the rows have 3"),
        ("@relation r\n@attribute a real\n@data\n1\n2,5%\n", "a", "line 5: expected 1 cells"),
        ("@relation r\n@attribute a real\n@data\n{1 5}\n", "a", "line 4: expected 1 cells"),
        ("@relation r\n@data\n1\n", "a", "needs one @attribute line"),
        ("1 1:1 7\n", "a", "expected index:value"),
        ("1 1:1e999\n", "a", "not a finite number"),
    ],
)
def test_invalid_file_error_names_the_cause(content, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_and_read(tmp_path, content, name)


def test_small_blocks_preserve_values_and_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    monkeypatch.setattr(data_files, "LIBSVM_BLOCK_BYTES", 64)
    table = write_and_read(tmp_path, "a;label\n" + "".join(f"{n},5;x\n" for n in range(500)))
    assert table.X["a"].tolist() == [f"{n},5" for n in range(500)]
    lines = "".join(f"{n} {n + 1}:2\n" for n in range(99))
    np.testing.assert_array_equal(write_and_read(tmp_path, lines, "a").X.toarray(), 2 * np.eye(99))
    with pytest.raises(ValueError, match="line 100,"):
        write_and_read(tmp_path, lines + "oops", "a")
