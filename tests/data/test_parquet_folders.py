"""A folder of Parquet files reads as the table that was written to it."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from ldpaudit import Auditor, Categorical, Inference, InputError, Numeric, Training
from ldpaudit.attach import attaching as intake
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.data.tables import as_table

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": rng.integers(18, 80, 600),
        "sex": rng.choice(["Female", "Male"], 600),
        "zone": rng.choice(["01", "02", "10"], 600),
    }
)
PEOPLE["y"] = (PEOPLE.age + 20 * (PEOPLE.sex == "Male") - 25 * (PEOPLE.zone == "02") > 50) * 1
ENCODER = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), ["sex", "zone"]), remainder="passthrough"
)
MODEL = make_pipeline(ENCODER, LogisticRegression()).fit(PEOPLE.drop(columns="y"), PEOPLE.y)
PRIVATE = {"age": Numeric(18, 80, levels=5), "sex": Categorical(["Female", "Male"])}


def write(folder, table, *keys):
    """With no note of the keys' types, as Spark and DuckDB write."""
    table = pa.table(table).replace_schema_metadata()
    pyarrow.dataset.write_dataset(
        table, folder, format="parquet", partitioning=list(keys), partitioning_flavor="hive"
    )
    return folder


def auditor(test, **keys):
    return Auditor(MODEL, test, label="y", private=PRIVATE, groups=["sex"], **keys)


def figures(test, **keys):
    inference = Inference(mechanisms="rr", epsilons=2, regions=False)
    training = Training(epsilons=2, runs=2) if "train" in keys else None
    found = auditor(test, **keys).run(inference, training, jobs=1).inference[0]
    groups = found.groupings["sex"].groups
    return {g.name: g.utility for g in groups} | {"all": found.utility.average.value}


@pytest.mark.parametrize("keys", [("sex", "zone"), ("y",)], ids="-".join)
def test_partitioned_folder_gives_the_figures_of_the_table(keys, tmp_path):
    folder, expected = write(tmp_path, PEOPLE, *keys), pytest.approx(figures(PEOPLE))
    assert figures(folder) == expected
    assert figures(folder, train=folder) == expected


@pytest.mark.parametrize(
    "values",
    [
        ["01", "2", "10"],
        ["1.1", "1.10", "2"],
        ["a/b", "50% = ½", None],
        [-1, 0, 20],
        [1, 2, None],
        [0.5, 1.0, 1e-9],
        [True, False, True],
    ],
    ids=range(7),
)
def test_keys_keep_their_values(values, tmp_path):
    table = pa.table({"n": [0, 1, 2], "k": values})
    found = as_table(write(tmp_path, table, "k"), "test").frame
    pd.testing.assert_frame_equal(found.sort_values("n", ignore_index=True), table.to_pandas())


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_digits_that_the_writer_notes_as_text_stay_text(library, tmp_path):
    table = {"n": [0, 1], "k": ["1", "2"]}
    if library == "pandas":
        pd.DataFrame(table).to_parquet(tmp_path, partition_cols=["k"])
    else:
        pl.DataFrame(table).write_parquet(tmp_path, partition_by="k")
    assert as_table(tmp_path, "test").frame.to_dict("list") == table


def test_hash_covers_the_keys_and_not_the_place(tmp_path):
    before = ParquetFolder.at(write(tmp_path / "a", PEOPLE, "sex")).file_hash
    moved = (tmp_path / "a").rename(tmp_path / "run=2")
    assert ParquetFolder.at(moved).file_hash == before
    (moved / "sex=Male").rename(moved / "sex=Other")
    assert ParquetFolder.at(moved).file_hash != before


@pytest.mark.parametrize("given", ["table", "table/data", "table/data/sex=Male", "."])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_table_with_a_log_is_refused(log, kind, given, tmp_path):
    write(tmp_path / "table/data", PEOPLE, "sex")
    (tmp_path / "table" / log).parent.mkdir()
    (tmp_path / "table" / log).write_text("{}")
    with pytest.raises(InputError, match=f"{kind}.*plain Parquet"):
        auditor(tmp_path / given)


def test_decimal_column_reads_as_numbers_with_and_without_training_rows(tmp_path):
    decimals = PEOPLE.assign(age=[Decimal(age).quantize(Decimal("0.01")) for age in PEOPLE.age])
    folder, expected = write(tmp_path, decimals, "zone"), pytest.approx(figures(PEOPLE))
    assert figures(folder) == expected
    assert figures(folder, train=folder) == expected


def test_empty_column_of_one_file_and_a_saved_index_are_read(tmp_path):
    for name, x in (("a", [None]), ("b", [1.5])):
        pd.DataFrame({"x": x, "id": name}).set_index("id").to_parquet(tmp_path / f"{name}.parquet")
    found = as_table(tmp_path, "test", ["x", "id"]).frame
    assert (found.x.dtype, list(found.id)) == (float, ["a", "b"])


def test_sample_is_seeded_bounded_and_even_over_files(tmp_path):
    sizes = [70_000, 20_000, 10_000]  # The first takes two batches.
    table = {"n": np.arange(sum(sizes)), "k": np.repeat([0, 1, 2], sizes)}
    folder = ParquetFolder.at(write(tmp_path, table, "k"))
    first, again = (
        as_table(folder.sample(2000, np.random.default_rng(1)), "test").frame for _ in range(2)
    )
    assert first.equals(again)
    assert first.n.nunique() == len(first) == 2000
    assert list(first.k) == list(table["k"][first.n])
    assert np.bincount(first.n // 10_000) == pytest.approx([200] * 10, abs=55)


def test_proxy_that_shows_only_across_files_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "SAMPLE_ROWS", 300)
    people = PEOPLE.assign(zone=PEOPLE.sex.map({"Female": "01", "Male": "02"}))
    result = auditor(write(tmp_path, people, "sex")).run(Inference(epsilons=2), jobs=1)
    assert result.setup.test_rows == 600
    assert any(
        f.message.startswith("The inputs that are not private predict sex with a score of 1.00")
        for f in result.findings
    )


def test_partition_of_missing_values_is_audited_with_the_rest(tmp_path):
    people = PEOPLE.assign(sex=PEOPLE.sex.mask(PEOPLE.index % 10 == 0))
    folder = write(tmp_path, people, "sex")
    assert (folder / "sex=__HIVE_DEFAULT_PARTITION__").is_dir()
    assert figures(folder) == pytest.approx(figures(people))


def test_function_is_audited_on_a_folder_that_is_partitioned_by_its_label(tmp_path):
    def accuracy(test):
        auditor = Auditor(
            lambda frame: (frame.age > 50) * 1, test, label="y", private=PRIVATE, positive=1
        )
        found = auditor.run(Inference(mechanisms="rr", epsilons=2, regions=False), jobs=1)
        return found.inference[0].utility.average.value

    people = PEOPLE.assign(y=(PEOPLE.age > 50) * 1)
    assert accuracy(write(tmp_path, people, "y")) == pytest.approx(accuracy(people))
