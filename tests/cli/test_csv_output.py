import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from widemargin.cli.csv_output import encode_csv, encode_csv_row


def test_cells_that_start_a_spreadsheet_formula_are_escaped():
    row = ["=1+1", -1, "-1", "-1e5", "@a", "+x", "-", "-1+1"]
    assert encode_csv_row(row) == b"'=1+1,-1,-1,-1e5,'@a,'+x,-,'-1+1\n"
    assert encode_csv([["a;=b", "c"], [1.5, "-1,5"]]) == b'"a;=b",1.5\nc,"-1,5"\n'


@given(st.lists(st.text('a=,;" \t\r\n', max_size=5)))
def test_each_cell_is_one_row_and_no_formula(cells):
    rows = list(csv.reader(io.StringIO(encode_csv([cells]).decode(), newline="")))
    assert [cell.removeprefix("'") for (cell,) in rows] == cells
    assert not any(cell.lstrip().startswith("=") for (cell,) in rows)
