"""Every form of one table reads as the clean file does."""

import csv
import gzip
import io
import random
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ldpaudit
from ldpaudit.data.columns import typed_column
from ldpaudit.data.readers import base as limits
from ldpaudit.data.tables import as_table, check_file
from ldpaudit.schema.data_settings import ReadOptions
from tests.models.people import infer

pytestmark = pytest.mark.quick

PEOPLE = pd.DataFrame(
    {
        "age": [34, 51, 28, 45],
        "home town": ["Zürich", "NA", "Köln", "NA"],
        "pay": [52000.5, 1250000.25, 900.0, 7300.75],
        "ratio": [1.234, 2.345, np.nan, 31.125],
        "y": [1, 0, 1, 0],
    }
)
NAMES = ["y", "age", "home town"]
CLEAN = PEOPLE.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = PEOPLE.to_csv(index=False, sep=";", decimal=",")
SPACED = PEOPLE.to_csv(
    index=False, sep="\t", na_rep="NaN", lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
)
ROWS = [list(PEOPLE), *PEOPLE.astype(object).where(PEOPLE.notna(), None).to_numpy().tolist()]


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        change(sheet)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def feather(frame):
    frame.to_feather(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(source, names=NAMES, **keys):
    return as_table(source, "test", names, ReadOptions(**keys))


def assert_clean(table):
    typed = pd.DataFrame({name: typed_column(table, name) for name in table.frame})
    pd.testing.assert_frame_equal(typed, PEOPLE, check_dtype=False, check_like=True)


FORMS = {
    "clean": (CLEAN, ""),
    "gzip": (gzip.compress(CLEAN.encode()), ""),
    "zip": (zipped(**{"a.csv": CLEAN, "__MACOSX/._a.csv": "x"}), ""),
    "tabs": (CLEAN.replace(",", "\t"), "`separator`"),
    "declared separator": ("sep=;\n" + CLEAN.replace(",", ";"), ""),
    "decimal comma": (GERMAN, "`decimal`"),
    "thousands points": (GERMAN.replace("1250000", "1.250.000"), "`thousands`"),
    "thousands spaces": (GERMAN.replace("52000", "52\u202f000"), "`thousands`"),
    "thousands commas": (CLEAN.replace("52000.5", '"52,000.5"'), "`thousands`"),
    "mark": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.encode("utf-16"), "`encoding`"),
    "utf-16 without mark": (CLEAN.encode("utf-16-be"), "`encoding`"),
    "cp1252": (CLEAN.encode("cp1252"), "`encoding`"),
    "cr": (CLEAN.replace("\n", "\r"), ""),
    "titles": ("Survey, 2024\nLabel:,y\n\n" + CLEAN, "2 lines of text"),
    "empty rows": (f"\n{HEADER}\n,,,,\n  \n{BODY}\n", ""),
    "trailing separator": (HEADER + "\n" + BODY.replace("\n", ",\n"), ""),
    "spaces": (CLEAN.replace(",", " , "), ""),
    "runs of spaces": (SPACED.replace("\t", "   "), "by spaces"),
    "padded lines": ("  " + SPACED.replace("\t", " ").replace("\n", " \n  "), "by spaces"),
    "one padded line": (SPACED.replace("\t", " ").replace("0\n", "0 \n", 1), "by spaces"),
    "spaces and tabs": (SPACED.replace("\t", " \t", 7).replace("\t", " ", 3), "by spaces"),
    "index": (PEOPLE.to_csv(), "row index"),
    "order": (PEOPLE.iloc[:, ::-1].to_csv(index=False), ""),
    "header spelling": (CLEAN.replace("home town", " Home\xa0TOWN"), "taken to mean"),
    "repeated header": (CLEAN + HEADER, "first in line 6"),
    "error cell": (CLEAN.replace(",,", ",#DIV/0!,"), "1 cell with an error"),
    "parquet": (PEOPLE.to_parquet(), ""),
    "parquet index": (PEOPLE.set_index("age").to_parquet(), ""),
    "feather": (feather(PEOPLE), ""),
    "json lines": (PEOPLE.to_json(orient="records", lines=True), ""),
    "excel": (workbook(data=ROWS), ""),
    "excel sheets": (workbook(notes=[["About"]], data=[["Title"], [], *ROWS]), "`sheet`"),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_reads_as_the_clean_file(form, file):
    content, guess = FORMS[form]
    assert_clean(table := read(file(content)))
    assert guess in " ".join(table.guesses) if guess else not table.guesses


@pytest.mark.parametrize("form", ["thousands points", "titles", "excel sheets", "json lines"])
def test_form_gives_the_clean_audit(form, file):
    def audit(content):
        private = {"age": ldpaudit.Numeric(0, 100, levels=2)}
        return infer(lambda f: f.pay / f.age < 2000, file(content), private, groups=["home town"])

    assert audit(FORMS[form][0]).inference == audit(CLEAN).inference


def test_declared_encoding_is_used_or_refused_by_its_line(file):
    assert_clean(read(path := file(CLEAN.encode("cp850")), encoding="cp850"))
    with pytest.raises(ldpaudit.InputError, match=r"line 2\. Set `encoding`"):
        read(path, encoding="utf-8")


def test_tables_in_memory():
    arrow = pa.Table.from_pandas(PEOPLE)
    polars = pl.from_arrow(arrow)
    shouting = PEOPLE.rename(columns={"age": "AGE "}).assign(**{"Unnamed: 0": 1})
    for source in (arrow, polars, polars.lazy(), PEOPLE.to_records(index=False), shouting):
        assert_clean(read(source))
    for array in (PEOPLE.to_numpy(), PEOPLE.to_numpy().astype(str)):
        assert_clean(read(array, columns=list(PEOPLE)))
    categories = polars.with_columns(pl.col("home town").cast(pl.Categorical))
    assert list(read(categories).frame["home town"]) == list(PEOPLE["home town"])
    assert list(read({"X_test": [1], "Y_test": [0]}, ["y", "x"]).frame) == ["x", "y"]
    with pytest.raises(ldpaudit.InputError, match="`columns`"):
        read(np.zeros((2, 2)))


def test_empty_rows_are_counted(file):
    assert [rows.rows for rows in read(file(FORMS["empty rows"][0])).dropped] == [3]
    assert [rows.rows for rows in read(file(CLEAN + "\n,,,,\n")).dropped] == [2]


def test_names_that_a_model_was_trained_on_are_kept(file):
    assert read(file(PEOPLE.to_csv()), ["y", "Unnamed: 0"]).has("Unnamed: 0")
    assert read(file(CLEAN), ["y", "home_town"]).has("home town")


@pytest.mark.parametrize(
    ("content", "key", "value"),
    [
        (BODY, "columns", list(PEOPLE)),
        (workbook(a=ROWS[:2], b=ROWS), "sheet", "b"),
        (workbook(a=ROWS[:2], b=ROWS), "sheet", 3),
        ("1,2,3,4,5\n" + CLEAN, "header_row", 2),
    ],
    ids=range(4),
)
def test_refusal_names_the_key_that_settles_it(content, key, value, file):
    check_file(path := file(content), "test")
    with pytest.raises(ldpaudit.InputError, match=f"`{key}`"):
        read(path)
    assert_clean(read(path, **{key: value}))


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_number_with_two_readings_blocks_only_where_it_is_used(mark, other, file):
    path = file(f"x;y\n1{mark}234;0\n12{mark}500;1\n")
    with pytest.raises(ldpaudit.InputError, match="`decimal`"):
        read(path, ["y", "x"])
    table = read(path, ["y"])
    with pytest.raises(ldpaudit.InputError, match="`decimal`"):
        table.require("x", "a feature")
    assert list(read(path, decimal=mark).frame.x) == ["1.234", "12.500"]
    assert list(read(path, decimal=other).frame.x) == ["1234", "12500"]


def test_stored_number_is_never_given_a_thousands_mark(file):
    path = file(workbook(a=[["x", "z", "y"], [1.234, "1,5", 0], ["7", "2,5", 1]]))
    assert list(typed_column(read(path), "x")) == [1.234, 7]


def test_error_cells_are_reported(file):
    table = read(file(workbook(a=[["x", "y"], ["#DIV/0!", 0], [1, 1]])))
    assert "1 cell with an error" in table.guesses[0]


BROKEN = {
    "totals": (CLEAN + "Total,,1310201.5,,2\n", "line 6 looks like a row of totals"),
    "note": (workbook(a=[*ROWS, [], ["Source: survey"]]), "row 7 looks like a note"),
    "units": (f"{HEADER}\nyears,,EUR,,\n{BODY}", "line 2 looks like units"),
    "short": (CLEAN[:-12], "line 5 has 3 cells"),
    "shifted": (CLEAN + "1,a,b,2,3,\n", "line 6 has 6 cells"),
    "open quote": ('age,y\n1,"a\n2,b\n3,c\n', "line 2 cannot be read"),
    "mixed marks": ("age;y\n1,5;0\n2.5;1\n", "mixes decimal points and commas"),
    "nested archives": (zipped(a=zipped(b=zipped(c=zipped(d=CLEAN)))), "archives within"),
    "two columns": ("age,x,age,y\n1,2,3,0\n", r"named 'age' that differ \(columns 1 and 3"),
    "gap among spaces": ("age  x  y \n1  2  0 \n1     0 \n3  4  1 \n", "line 3 has 2 cells"),
    "nul": (CLEAN.replace("NA", "N\0A", 1), "line 3 has a control character"),
    "two spellings": ("Age,AGE,y\n1,2,0\n", "each could be 'age'"),
    "merged": (workbook(lambda sheet: sheet.merge_cells("B2:B3"), a=ROWS), "row 2 has merged"),
    "far cell": (workbook(lambda sheet: sheet.cell(10**6, 16000, 1), a=ROWS), "reaches to"),
    "two members": (zipped(a=CLEAN, b=CLEAN), "holds 'a', 'b'"),
    "header only": (HEADER, "is empty"),
    "separators only": (",,\n,,\n", "is empty"),
    "empty workbook": (workbook(), "is empty"),
    "pickle": (b"\x80\x04\x95", "is a pickle"),
    "web page": ("<!DOCTYPE html>\n<p>Sign in", "web page"),
    "binary": (bytes(range(256)), "not a table"),
    "json array": (PEOPLE.to_json(orient="records"), "JSON Lines"),
    "wide": ("a," * 20_000 + "y\n", "limit is 20,000"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_fault_is_named(fault, file):
    content, message = BROKEN[fault]
    with pytest.raises(ldpaudit.InputError, match=message):
        read(file(content))


@pytest.mark.parametrize("form", ["gzip", "zip", "parquet", "feather", "excel", "json lines"])
def test_truncated_file_is_refused(form, file):
    content = FORMS[form][0]
    for end in (0, 7, len(content) // 3, len(content) - 5):
        with pytest.raises(ldpaudit.InputError):
            read(file(content[:end]))


@pytest.mark.parametrize("form", ["clean", "parquet", "feather", "json lines"])
def test_limit_on_cells(form, file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 10)
    with pytest.raises(ldpaudit.InputError, match="limit is 10 cells"):
        read(file(FORMS[form][0]))


def test_limit_on_unpacked_size(file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    np.savez_compressed(arrays := io.BytesIO(), y=np.zeros(10_000))
    text, frame = CLEAN + BODY * 500, pd.DataFrame({"y": ["a" * 100] * 500})
    for content in (gzip.compress(text.encode()), zipped(a=text), arrays.getvalue()):
        with pytest.raises(ldpaudit.InputError, match="when unpacked"):
            read(file(content))
    with pytest.raises(ldpaudit.InputError, match="when unpacked"):
        read(file(frame.to_parquet()))


@pytest.mark.parametrize("seed", range(4))
def test_random_tables_in_random_dialects(seed, file):
    rng = random.Random(seed)
    words = ["a", "NA", "é b", "x,y", "p;q", 'say "no"', "two\nlines", "a|b", "€"]
    for _ in range(50):
        decimal = rng.choice(".,")
        thousands = rng.choice(["", " ", "'", "," if decimal == "." else "."])
        marks = str.maketrans({".": decimal, ",": thousands})
        count, pool = rng.randint(1, 12), words[: rng.choice([3, 9])]
        table = {"y": [rng.randint(0, 1) for _ in range(count)]}
        for at in range(rng.randint(1, 3)):
            table[f"n {at}"] = [rng.randint(-(10**8), 10**8) / 100 for _ in range(count)]
            table[f"t{at}"] = rng.choices(pool, k=count)
        order = rng.sample(list(table), len(table))
        rows = [[rng.choice([str.upper, str])(name) for name in order]]
        for row in zip(*(table[name] for name in order), strict=True):
            rows.append([f"{c:,.2f}".translate(marks) if type(c) is float else c for c in row])
        if rng.random() < 0.3:
            rows = [[at or "", *row] for at, row in enumerate(rows)]
        rows.insert(rng.randint(1, len(rows)), [])
        csv.writer(
            text := io.StringIO(newline=""),
            delimiter=rng.choice(",;\t|"),
            lineterminator=(end := rng.choice(["\n", "\r\n", "\r"])),
            quoting=csv.QUOTE_ALL if end == "\r" else rng.choice([csv.QUOTE_ALL, 0]),
        ).writerows([["A title"], []] * rng.randint(0, 2) + rows)
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        content = text.getvalue().encode(encoding)
        path = file(rng.choice([bytes, gzip.compress])(content))
        found = read(path, list(table), encoding=encoding if encoding == "cp1252" else None)
        assert {name: list(typed_column(found, name)) for name in found.frame} == table, content
        assert [rows.rows for rows in found.dropped] == [1]


TWICE = pd.DataFrame([[1, 30, "a", 0], [2, 40, "b", 1]], columns=["score", "age", "score", "y"])


@pytest.mark.parametrize("form", ["csv", "excel", "frame", "arrow"])
def test_repeated_name_blocks_only_where_it_is_used(form, file):
    source = {
        "csv": lambda: file(TWICE.to_csv(index=False)),
        "excel": lambda: file(workbook(a=[list(TWICE), *TWICE.to_numpy().tolist()])),
        "frame": lambda: TWICE,
        "arrow": lambda: pa.table([list(c) for _, c in TWICE.items()], names=list(TWICE)),
    }[form]()
    table = read(source, ["y", "age"])
    assert list(typed_column(table, "age")) == [30, 40]
    for use in (lambda: table.require("score", "a group"), lambda: read(source, ["y", "SCORE"])):
        with pytest.raises(ldpaudit.InputError, match="columns 1 and 3"):
            use()
    # A model that was trained on pandas' reading of the file knows both.
    both = read(source, ["y", "score", "score.1"])
    assert list(both.frame) == list(pd.read_csv(io.StringIO(TWICE.to_csv(index=False))))
    assert list(both.frame["score.1"]) == ["a", "b"]


def test_equal_columns_of_one_name_are_not_in_doubt(file):
    assert list(read(file("age,y,age\n3,0,3\n4,1,4\n")).frame.age) == ["3", "4"]


def test_single_spaces_can_end_in_an_empty_cell(file):
    assert list(read(file("y age\n0 3\n1 \n0 4\n")).frame.age) == ["3", "", "4"]


def test_spaces_in_a_file_with_no_header(file):
    table = read(file(" 3  1,5  0\n41  2,5  1 \n"), columns=["age", "x", "y"])
    assert table.frame.to_dict("list") == {"age": ["3", "41"], "x": ["1.5", "2.5"], "y": ["0", "1"]}


@pytest.mark.parametrize(("value", "style"), [(-(2**63), "yyyy-mm-dd"), (1e10, "[h]:mm:ss")])
@pytest.mark.parametrize("top", [1, 3])
def test_impossible_date_is_refused_by_its_row(value, style, top, file):
    def dated(sheet):
        sheet.cell(top + 1, 6, 45000).number_format = style
        sheet.cell(top + 3, 6, value).number_format = style

    with pytest.raises(ldpaudit.InputError, match=f"row {top + 3} of the sheet 'a' .* column 6"):
        read(file(workbook(dated, a=[[]] * (top - 1) + ROWS)))


def test_a_bug_in_the_reader_is_not_blamed_on_the_file(file, monkeypatch):
    monkeypatch.setattr("ldpaudit.data.readers.grid._plain_numbers", lambda *_, **__: int("x"))
    with pytest.raises(ValueError, match="invalid literal") as raised:
        read(file(CLEAN))
    assert not isinstance(raised.value, ldpaudit.InputError)


def test_a_file_remembers_its_cells_as_typed_and_their_lines(file):
    table = read(file('y,sex,pay\n,Male,1\n1, Male ,"1,200.5"\n,,\n0, Female,#DIV/0!\n'))
    table = table.keeping(np.array([False, True, True]), "test", "they have no label")
    assert table.frame[["sex", "pay"]].to_numpy().tolist() == [["Male", "1200.5"], ["Female", ""]]
    assert table.as_typed("sex").tolist() == [" Male ", " Female"]
    assert table.as_typed("pay").tolist() == ["1,200.5", "#DIV/0!"]
    assert [table.place(0), table.place(1)] == ["line 3", "line 5"]


@pytest.mark.filterwarnings("error:.*load_merged_cells")
def test_merged_cells_are_found_without_relying_on_calamines_default(file):
    content, message = BROKEN["merged"]
    with pytest.raises(ldpaudit.InputError, match=message):
        read(file(content))
