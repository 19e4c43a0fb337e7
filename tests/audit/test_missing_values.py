"""A missing private value is replaced by the column's fill before the noise, so it is private."""

import json
import math
import tomllib

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import ldpaudit
from ldpaudit import Auditor, Categorical, Design, Gate, Inference, Numeric, Randomiser, Training
from ldpaudit.mechanisms import ENCODINGS, MECHANISMS
from ldpaudit.report.topics import unprotected
from tests.released.audits import OneBit
from tests.released.pins import command

LAB = {"lab": Numeric(0, 10)}
PURE = [name for name, kind in MECHANISMS.items() if not kind.uses_delta]
NO_DESIGN = Design(enabled=False)
DRAWS = 20_000

pytestmark = pytest.mark.filterwarnings("ignore:The model breaks")


def patients(rows=2000, seed=0):
    """Only the ill have a lab value."""
    rng = np.random.default_rng(seed)
    ill = rng.random(rows) < 0.4
    lab = np.where(ill, rng.uniform(3, 9, rows), np.nan)
    return pd.DataFrame({"lab": lab, "sex": rng.choice(["F", "M"], rows), "ill": ill * 1})


def lab_auditor(table, private=LAB, source=None, **options):
    model = DecisionTreeClassifier(max_depth=1).fit(table[["lab"]], table["ill"])
    test = table if source is None else source
    return Auditor(model, test, label="ill", private=private, groups="sex", **options)


def laplace(auditor, **options):
    inference = Inference(mechanisms="laplace", epsilons=2, **options)
    return auditor.run(inference, Training(enabled=False), design=NO_DESIGN, jobs=1)


def assert_odds_at_most(epsilon, outputs):
    """`outputs` has `DRAWS` for each input in turn. Counts may be off by four standard errors."""
    counts = pd.crosstab(np.arange(len(outputs)) // DRAWS, outputs).to_numpy()
    most, least = counts.max(axis=0), counts.min(axis=0)
    assert (most - 4 * np.sqrt(most) <= math.exp(epsilon) * (least + 4 * np.sqrt(least))).all()
    assert (most > 1.2 * least).any(), "the outputs do not depend on the input at all"


@pytest.mark.parametrize("mechanism", [*PURE, OneBit])
@pytest.mark.parametrize("seed", range(3))
def test_no_number_is_much_likelier_for_one_input_than_another(mechanism, seed):
    rng = np.random.default_rng(seed)
    epsilon, fill = rng.uniform(0.7, 2), [None, 0, 7][seed]
    domain = Numeric(0, 10, levels=6, integer=seed == 1, fill=fill)
    table = pd.DataFrame({"x": np.repeat([np.nan, -5, 10, rng.uniform(0, 10)], DRAWS)})
    sent = Randomiser({"x": domain}, mechanism, epsilon, seed).fit_transform(table)["x"]
    assert_odds_at_most(epsilon, np.floor(sent).fillna(-1))


@pytest.mark.parametrize("mechanism", ["rr", *ENCODINGS])
@pytest.mark.parametrize("gap", [0.0, np.nan])
def test_no_set_of_indicators_is_much_likelier_for_one_input_than_another(mechanism, gap):
    table = pd.DataFrame(np.vstack([np.eye(3), [gap] * 3]).repeat(DRAWS, 0), columns=list("abc"))
    private = {"answer": Categorical(list("ABC"), one_hot=list("abc"))}
    sent = Randomiser(private, mechanism, 1, 0).fit_transform(table)
    assert_odds_at_most(1, sent.fillna(9) @ [1, 10, 100])


def test_no_category_is_much_likelier_for_one_input_than_another():
    table = pd.DataFrame({"c": np.repeat(["a", "b", "c", None], DRAWS)})
    sent = Randomiser({"c": Categorical(list("abc"))}, "rr", 1, 0).fit_transform(table)
    assert_odds_at_most(1, sent["c"].fillna("missing"))


def test_the_randomiser_keeps_the_fill_that_it_learnt_from_rows_without_gaps():
    private = {"pay": Numeric(0, 200_000), "town": Categorical(["Ayr", "Ely"])}
    train = pd.DataFrame({"pay": [100.0, 51_234.56, 190_000], "town": ["Ayr", "Ely", "Ely"]})
    randomiser = Randomiser(private, "laplace", 1e9, 0).fit(train)
    assert randomiser.fills_ == {"pay": 51_000, "town": "Ely"}
    sent = randomiser.transform(pd.DataFrame({"pay": [np.nan, 5.0], "town": [None, "Ayr"]}))
    assert sent["pay"].tolist() == pytest.approx([51_000, 5], abs=0.01)
    assert sent["town"].tolist() == ["Ely", "Ayr"]


@pytest.mark.parametrize(
    ("values", "fill"),
    [
        ([3.33] * 10 + [6.449] + [8.0] * 10, 6.4),
        ([3.33] * 10 + [6.4] + [8.0] * 10, 6),  # It would be one person's value.
        ([8.7] * 9, 5),  # So few people do not decide a published number.
    ],
)
def test_the_default_fill_is_nobodys_value(values, fill):
    table = patients(100).assign(lab=pd.Series(values))
    assert laplace(lab_auditor(table)).inference[0].rules[0]["fill"] == fill


def test_a_fill_does_not_name_a_rare_category_that_was_inferred():
    table = patients(40)[["sex", "ill"]].assign(job=["Astronaut"] * 3 + ["Bishop"] + [None] * 36)
    auditor = Auditor(lambda rows: rows["job"].isna() * 1, table, label="ill", private=["job"])
    assert "Astronaut" not in str(laplace(auditor).to_dict())


def test_a_lab_value_that_only_the_ill_have_does_not_pass_at_a_tiny_epsilon():
    auditor = lab_auditor(patients())
    inference = Inference(mechanisms="piecewise", epsilons=0.1)
    assert auditor.run(inference, jobs=1).exit_code == 1
    result = auditor.run(inference, gate=Gate(min_utility=0.93), jobs=1)
    assert result.inference[0].utility.average.value < 0.61
    assert result.recommendation is None
    assert result.design.epsilon_total > math.log(0.93 / 0.07)
    assert "missing" not in " ".join(unprotected(result, result.inference).sentences)


def test_nor_does_it_pass_the_limits_that_init_proposes(tmp_path, monkeypatch):
    joblib, table = pytest.importorskip("joblib"), patients()
    monkeypatch.chdir(tmp_path)
    table.to_csv("test.csv", index=False)
    joblib.dump(DecisionTreeClassifier(max_depth=1).fit(table[["lab"]], table["ill"]), "m.joblib")
    command("init", "m.joblib", "test.csv", "--label", "ill", "--trust-model")
    config = tomllib.loads((tmp_path / "audit.toml").read_text("utf-8"))
    limits = {key: value for key, value in config["gate"].items() if key[:4] in ("min_", "max_")}
    inference = Inference(mechanisms="piecewise", epsilons=0.1)
    result = lab_auditor(table).run(inference, gate=Gate(**limits), design=NO_DESIGN, jobs=1)
    assert (result.exit_code, result.recommendation) == (1, None)


def above(rows):
    """A model for which a gap is a class of its own."""
    return np.where(rows["lab"].isna(), 1, rows["lab"] > 5) * 1


@pytest.mark.parametrize("fill", [2.0, 8.0])
def test_a_gap_has_the_utility_and_the_region_of_its_fill(fill):
    table = patients(40)
    private = {"lab": Numeric(0, 10, integer=True, fill=fill)}
    auditor = Auditor(above, table[["lab", "ill"]], label="ill", private=private)
    gaps, beyond = table["lab"].isna(), math.exp(-abs(5.5 - fill) / 5) / 2
    utility, mass = auditor.utility("laplace", 2)[gaps], auditor.region_mass("laplace", 2)[gaps]
    assert utility["value"].to_numpy() == pytest.approx(1 - beyond if fill > 5 else beyond)
    assert mass["value"].to_numpy() == pytest.approx(1 - beyond if fill > 5 else 0)
    assert set(auditor.regions()[gaps]["empty"]) == {fill < 5}


@pytest.mark.parametrize("mechanism", ["rr", "laplace"])
def test_both_stages_share_the_fill_and_the_model_meets_no_gap(mechanism):
    seen = []

    class Watched(DecisionTreeClassifier):
        def fit(self, X, y, **keywords):
            seen.append(np.asarray(X))
            return super().fit(X, y, **keywords)

    test, train = patients(400), patients(400, seed=1).assign(lab=lambda t: t["lab"] / 2)
    model = Watched(max_depth=1).fit(train[["lab"]], train["ill"])
    training = Training(
        settings="features", mechanisms=mechanism, epsilons=0.1, serve="private", runs=3
    )
    result = Auditor(model, test, train=train, label="ill", private=LAB).run(
        Inference(mechanisms=mechanism, epsilons=0.1), training, jobs=1
    )
    fill = round(test["lab"].median(), 1)
    assert {candidate.rules[0]["fill"] for candidate in result.candidates} == {fill}
    assert all(f"replaced by {fill:g}." in c.formulas["lab"] for c in result.candidates)
    assert not np.isnan(seen[-1]).any()
    assert max(candidate.accuracy.private.value for candidate in result.candidates) < 0.7


def test_every_file_of_a_folder_has_the_same_fill(tmp_path):
    table = patients(300).assign(ill=lambda t: (t["lab"] > 6) * 1).sort_values("lab")
    for number, part in enumerate((table[::-1][:200], table[::-1][200:])):
        part.to_parquet(tmp_path / f"{number}.parquet", index=False)
    whole, files = (laplace(lab_auditor(table, source=s)).inference[0] for s in (None, tmp_path))
    assert files.rules == whole.rules
    assert files.utility.average.value == pytest.approx(whole.utility.average.value)
    assert files.region_mass.average.value == pytest.approx(whole.region_mass.average.value)


def test_a_fill_that_follows_the_data_leaves_the_id_and_the_stage_can_set_another():
    tables = patients(200), patients(200).assign(lab=lambda t: t["lab"] - 2)
    first, second = (laplace(lab_auditor(table)).inference[0] for table in tables)
    assert first.id == second.id
    assert first.rules != second.rules
    table = patients(200).assign(ill=lambda t: (t["lab"] > 6) * 1)
    staged = laplace(lab_auditor(table), fill={"lab": 1}).inference[0]
    declared = laplace(lab_auditor(table, {"lab": Numeric(0, 10, fill=1)})).inference[0]
    assert (staged.rules, staged.utility) == (declared.rules, declared.utility)


def test_the_lines_that_adopt_a_recommendation_hold_its_fill():
    table = patients(600).assign(ill=lambda t: (t["lab"] > 6) * 1)
    auditor, gate = lab_auditor(table), Gate(min_utility=0.8, max_recall_loss=False)
    inference = Inference(mechanisms="laplace", fill={"lab": 1})
    option = auditor.run(inference, gate=gate, design=NO_DESIGN, jobs=1).recommendation
    lines = tomllib.loads(option.toml)["inference"]
    assert lines["fill"] == {"lab": 1}
    (adopted,) = auditor.run(Inference(**lines), jobs=1).inference
    assert (adopted.id, adopted.rules, adopted.utility) == (option.id, option.rules, option.utility)


@pytest.mark.parametrize(
    "domain", [Numeric(0, 10, levels=5, fill=7), Categorical([3, 7, 9], fill=7)]
)
def test_a_standard_plan_gives_the_missing_cell_the_weights_of_the_fill(domain):
    table = patients(60).assign(lab=np.resize([3, 3, 7, 9, np.nan], 60))
    plan = lab_auditor(table, {"lab": domain}).plan("piecewise", 2)
    with_gap, with_fill = (pd.DataFrame({"lab": [value] * 200}) for value in (np.nan, 7))
    assert plan.randomise(with_gap, seed=0).equals(plan.randomise(with_fill, seed=0))


def test_the_scorer_uses_the_fill_that_the_pipeline_was_trained_with():
    train = patients(400).assign(ill=lambda t: (t["lab"] > 6) * 1)
    test = train.assign(lab=train["lab"] / 2)
    pipeline = make_pipeline(Randomiser(LAB, "laplace", 20, 0), DecisionTreeClassifier(max_depth=1))
    pipeline.fit(train[["lab"]], train["ill"])
    declared = {"lab": Numeric(0, 10, fill=pipeline[0].fills_["lab"])}

    def score(private, model):
        scorer = ldpaudit.make_scorer("utility", private, "laplace", 5)
        return scorer(model, test[["lab"]], test["ill"])

    assert score(LAB, pipeline) == score(declared, pipeline[1]) != score(LAB, pipeline[1])


@pytest.mark.parametrize("last", [1, np.nan])
def test_a_deployed_system_that_sent_gaps_is_not_taken_for_a_candidate(last):
    table = patients(400).assign(lab=np.resize([3, 7, 7, 3, last], 400))
    auditor = lab_auditor(table, {"lab": Categorical([1, 3, 7])}, already_randomised={"lab": 2})
    codes = {finding.code for finding in laplace(auditor).findings if finding.blocks}
    assert ("deployed_with_gaps" in codes) == np.isnan(last)


def test_a_stored_result_whose_rules_have_no_fill_says_so_and_does_not_pass_again(tmp_path):
    result = laplace(lab_auditor(patients(400).assign(ill=lambda t: (t["lab"] > 6) * 1)))
    (candidate,) = (stored := result.to_dict())["inference"]
    del candidate["rules"][0]["fill"], candidate["unprotected_missing"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    earlier = ldpaudit.load(tmp_path)
    assert "missing" in " ".join(unprotected(earlier, earlier.inference).sentences)
    for audit, expected in ((result, []), (earlier, ["inconclusive"])):
        findings = audit.judged(Gate(min_utility=0.1)).findings
        assert [f.blocks for f in findings if f.code == "gaps_unprotected"] == expected
