"""The Python names of the first release behave as its manual says."""

import json

import numpy as np
import pytest

import ldpaudit
from ldpaudit import (
    AuditError,
    Auditor,
    Categorical,
    Estimate,
    Gate,
    Inference,
    InputError,
    Mechanism,
    Numeric,
    Result,
    Training,
    VerdictError,
)
from tests.released.audits import OneBit, as_released, audited
from tests.released.pins import differences

NAMES = """AuditError Auditor Categorical Estimate Gate Inference InputError Mechanism Numeric
    Result Training VerdictError __version__ load"""

RESULT_KEYS = """format_version title owner purpose version verdict setup gate provenance skipped
    regions inference training checks unsettled advisory findings recommendation advice exposure
    surface"""
ESTIMATE = ["value", "lower", "upper", "basis"]


@pytest.mark.parametrize("name", NAMES.split())
def test_public_name(name):
    assert name in ldpaudit.__all__
    assert hasattr(ldpaudit, name)


def test_short_forms_of_keywords():
    inference = Inference(mechanisms="rr", epsilons=np.array([1, 2]))
    assert (inference.mechanisms, inference.epsilons) == (("rr",), (1, 2))
    training = Training(settings="both", epsilons=1, correction="none")
    assert (training.settings, training.epsilons, training.correction) == (
        ("both",),
        (1,),
        ("none",),
    )
    gate = Gate(groups="sex", epsilon=2, max_disparity=None)
    assert (gate.groups, gate.epsilon) == (("sex",), 2)
    assert gate.max_disparity is False


@pytest.mark.parametrize("kind", [Inference, Training, Gate])
def test_faults_come_together_as_one_input_error(kind):
    with pytest.raises(InputError) as caught:
        kind(no_such_key=1, nor_this=2)
    assert len(caught.value.problems) == 2


def test_error_classes():
    assert issubclass(AuditError, Exception)
    assert {AuditError, ValueError} <= set(InputError.__mro__)
    assert {AuditError, AssertionError} <= set(VerdictError.__mro__)


def test_domains_read_back():
    numeric = Numeric(1, 9, levels=5, integer=True, share=2, collect=False)
    assert (numeric.low, numeric.high, numeric.levels) == (1, 9, 5)
    assert (numeric.integer, numeric.share, numeric.collect) == (True, 2, False)
    category = Categorical(["b", "a"], share=3, collect=False)
    assert (category.categories, category.share, category.collect) == (("b", "a"), 3, False)
    assert {Numeric(0, 1), Categorical([1, 2])} == {Numeric(0.0, 1.0), Categorical((1, 2))}


def test_estimates_read_back():
    def fields(estimate):
        return [getattr(estimate, field) for field in ESTIMATE]

    assert fields(Estimate.exact(0.5)) == [0.5, 0.5, 0.5, "exact"]
    assert fields(Estimate.approximate(0.5)) == [0.5, None, None, "approximate"]
    assert fields(Estimate.between(0.5, 0, 1, "bounded")) == [0.5, 0, 1, "bounded"]


def test_a_mechanism_needs_only_a_name_a_sampler_and_a_distribution_function():
    seen = set()

    class Uniform(Mechanism):
        name = "uniform"

        def sample(self, t, rng):
            return rng.random(t.shape)

        def cdf(self, t, x):
            seen.add((self.epsilon, self.delta, self.levels))
            return np.clip(x, 0, 1) + 0 * t

    assert (Uniform.uses_delta, Uniform(epsilon=1).support) == (False, None)
    assert "uniform" in Uniform(epsilon=1).formula
    auditor, _ = audited("three_classes")
    assert set(auditor.utility(Uniform, 3, delta=1e-3)["basis"]) == {"exact"}
    assert seen == {(3, 1e-3, 100)}


def test_a_mechanism_may_give_its_delta_and_formula():
    class Declared(OneBit):
        name, uses_delta = "declared", True

        @property
        def formula(self):
            return "one bit"

    auditor, _ = audited("three_classes")
    result = auditor.run(Inference(mechanisms=Declared, epsilons=1, delta=1e-3), jobs=1)
    (candidate,) = result.inference
    assert (candidate.mechanism, candidate.delta_total) == ("declared", 1e-3)
    assert "one bit" in candidate.formulas["hours"]


def test_a_mechanism_without_its_methods_is_refused():
    class Unfinished(Mechanism):
        name = "unfinished"

    with pytest.raises(InputError, match="Unfinished"):
        Inference(mechanisms=Unfinished)


def test_progress_is_called_with_step_done_and_total():
    auditor, calls = audited("training_logistic")[0], []
    auditor.run(training=Training(epsilons=1, runs=2), jobs=1, progress=lambda *a: calls.append(a))
    assert calls
    assert all(isinstance(step, str) and 0 <= done <= total for step, done, total in calls)


def _through_attributes(value, stored):
    """`stored`, read from `value` by attribute wherever that is not a plain mapping."""
    if isinstance(stored, dict):
        get = value.get if isinstance(value, dict) else lambda key: getattr(value, key)
        return {key: _through_attributes(get(key), inner) for key, inner in stored.items()}
    if isinstance(stored, list):
        return [_through_attributes(*pair) for pair in zip(value, stored, strict=True)]
    return value


@pytest.mark.parametrize("audit", ["lightgbm", "training_logistic"])
def test_a_results_attributes_are_the_keys_of_its_file(audit, tmp_path):
    auditor, result = audited(audit)
    assert isinstance(auditor, Auditor)
    assert isinstance(result, Result)
    assert result.save(tmp_path, ["json"])[-1] == tmp_path / "result.json"
    stored = json.loads((tmp_path / "result.json").read_bytes())
    assert stored == result.to_dict()
    assert set(RESULT_KEYS.split()) <= set(stored)
    assert differences(stored, _through_attributes(result, stored)) == []
    assert list(result.candidates) == [*result.inference, *result.training]
    assert {check.candidate for check in result.checks} <= {c.name for c in result.candidates}
    assert isinstance(result.candidates[0].accuracy.private, Estimate)


def test_a_result_says_its_verdict():
    _, result = audited("three_classes")
    failed = result.judged(Gate(min_utility=1))
    assert (failed.verdict, failed.exit_code) == ("fail", 1)
    assert "FAIL" in str(failed)
    assert "fail" in failed._repr_html_().lower()
    with pytest.raises(VerdictError):
        failed.raise_for_verdict()
    passed = result.judged(as_released(Gate(max_disparity=False, min_accuracy_ratio=False)))
    assert (passed.verdict, passed.exit_code, passed.raise_for_verdict()) == ("pass", 0, None)


def in_order(released, frame):
    return [column for column in frame.columns if column in released] == released


@pytest.mark.parametrize(
    ("audit", "utilities"), [("function", ["utility", "worst_utility"]), ("training_logistic", [])]
)
def test_columns_of_to_frame(audit, utilities):
    plain = "stage mechanism setting correction epsilon epsilon_total delta_total verdict"
    estimates = ["accuracy_private", "accuracy_loss", "balanced_accuracy", *utilities]
    estimates += ["disparity[sex]", "accuracy_ratio[sex]"]
    columns = [*plain.split(), "accuracy_clean"]
    columns += [name + end for name in estimates for end in ("", "_lower", "_upper")]
    _, result = audited(audit)
    assert in_order(columns, result.to_frame())
    assert len(result.to_frame()) == len(result.candidates)


def test_columns_of_the_answers_by_row():
    auditor, _ = audited("lightgbm")
    box = ["age_lower", "age_upper", "sex_values"]
    assert in_order(["radius", "proved", "empty", *box], auditor.regions())
    for frame in (auditor.utility("rr", 1), auditor.region_mass("rr", 1)):
        assert in_order(ESTIMATE, frame)
        assert list(frame.index) == list(range(300))
