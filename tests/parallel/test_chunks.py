import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ldpaudit import Categorical, Gate, Inference, InputError, Numeric
from ldpaudit.data.parquet_folder import ParquetFolder
from ldpaudit.report.pages import render_html
from tests.models.people import NO_DESIGN
from tests.parallel.audits import INFERENCE, MODEL, TABLE, auditor_of, numbers


def same_figures(first, second):
    first, second = first.to_dict(), second.to_dict()
    for key in ("inference", "regions", "checks", "setup"):
        assert numbers(first[key]) == pytest.approx(numbers(second[key]), abs=1e-6)
    assert first["verdict"] == second["verdict"]


def test_chunks_give_the_figures_of_the_whole(request):
    whole = auditor_of().run(INFERENCE)
    request.getfixturevalue("chunks")
    steps = []
    same_figures(
        auditor_of().run(INFERENCE, jobs=1, progress=lambda *step: steps.append(step)), whole
    )
    assert [done for _, done, _ in steps] == list(range(0, 1201, 200))


def test_sampled_chunks_keep_their_limits_and_precision(chunks):
    auditor = auditor_of(lambda frame: (frame.x > 0.5) * 1, private={"x": Numeric(0, 1)})
    result = auditor.run(Inference(mechanisms="laplace", epsilons=3), jobs=1)
    truth, found = stats.laplace.cdf(3 * np.abs(TABLE.x - 0.5)), result.inference[0].utility
    for estimate, true, precision in (
        (found.average, truth.mean(), 0.005),
        (found.worst, truth.min(), 0.02),
    ):
        assert estimate.lower <= true <= estimate.upper <= estimate.lower + 2 * precision + 1e-9
    assert (result.regions.rows, result.regions.proved_share) == (204, 0)


def test_equal_rows_are_analysed_once(chunks):
    calls = []

    def model(frame):
        calls.append(len(frame))
        return frame.c

    auditor = auditor_of(model, pd.concat([TABLE[:10]] * 120), private=["c"])
    calls.clear()
    auditor.run(Inference(epsilons=range(1, 6), regions=False), jobs=1)
    # Two outputs for each row and for each cut between chunks, and one a row for not asking.
    assert sum(calls) <= 2 * (10 + 5) + 10


def test_a_search_on_a_sample_is_confirmed_on_every_row(chunks):
    gate = Gate(min_utility=0.85)
    found = auditor_of().run(INFERENCE, gate=gate, design=NO_DESIGN, jobs=1).recommendation
    assert found.utility.average.value >= 0.85
    assert sum(group.rows for group in found.groupings["g"].groups) == len(TABLE)


@pytest.fixture
def folder(tmp_path):
    for number, start in enumerate(range(0, 1200, 400)):
        TABLE[start : start + 400].to_parquet(tmp_path / f"part-{number}.parquet")
    TABLE[:0].to_parquet(tmp_path / "part-3.parquet")
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


def test_a_folder_read_part_by_part_gives_the_figures_of_one_table(folder, monkeypatch):
    whole, auditor = auditor_of().run(INFERENCE), auditor_of(test=folder)

    def one_file(self, read=ParquetFolder.read):
        assert len(self.parts) == 1
        return read(self)

    with monkeypatch.context() as patch:
        patch.setattr(ParquetFolder, "read", one_file)
        same_figures(auditor.run(INFERENCE, jobs=1), whole)
    assert list(auditor.utility("rr", 1).value) == list(auditor_of().utility("rr", 1).value)
    assert auditor_of(test=folder, train=folder)._evaluator.subject.train.labels.tolist() == list(
        TABLE.y
    )


def test_a_later_part_adds_to_the_findings_and_is_named_in_its_faults(folder):
    TABLE[:50].assign(x=np.nan).to_parquet(folder / "part-4.parquet")
    messages = [
        finding.message for finding in auditor_of(test=folder).run(INFERENCE, jobs=1).findings
    ]
    assert any(m.startswith("x is missing in 50 of 1250 test rows") for m in messages)
    TABLE[:50].assign(c=7).to_parquet(folder / "part-4.parquet")
    with pytest.raises(InputError, match=r"part-4\.parquet.*outside its declared"):
        auditor_of(test=folder).run(INFERENCE, jobs=1)
    (folder / "part-4.parquet").write_text("cut short")
    with pytest.raises(InputError, match=r"part-4\.parquet is not a whole Parquet"):
        auditor_of(MODEL, folder)


@pytest.mark.parametrize(
    "later",
    [
        TABLE[600:].assign(y=TABLE.y.mask(TABLE.index % 5 == 0)),
        TABLE[600:].assign(y=np.nan),
        TABLE[600:].assign(g=TABLE.g.str.upper()),
        TABLE[600:].assign(y=TABLE.y + TABLE.y * (TABLE.z > 1)),
    ],
    ids=["labels as floats", "no labels", "other spelling", "another class"],
)
def test_files_that_differ_give_a_function_the_figures_of_one_table(later, tmp_path):
    parts = [TABLE[:600], later]
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / f"{number}.parquet")
    keys = {"private": {"c": Categorical([0, 1])}, "drop_unlabelled": True}
    apart, whole = (
        auditor_of(lambda frame: frame.c, source, **keys).run(Inference(epsilons=2), jobs=1)
        for source in (tmp_path, pd.concat(parts))
    )
    same_figures(apart, whole)
    assert apart.setup.classes == whole.setup.classes


def test_each_groups_utility_is_the_mean_of_its_rows(chunks):
    auditor = auditor_of()
    result = auditor.run(Inference(mechanisms="laplace", epsilons=1), jobs=1)
    expected = auditor.utility("laplace", 1).value.groupby(TABLE.g).mean()
    groups = result.inference[0].groupings["g"].groups
    assert {group.name: group.utility for group in groups} == pytest.approx(dict(expected))
    assert f"{expected.idxmin()}: {expected.min():.2f}"[:-1] in render_html(result)
