"""A plan that asks: its file, its questions, and the ε that no question can raise."""

import json
import math
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest

from ldpaudit import InputError, load_plan
from ldpaudit.plans import questions as module
from ldpaudit.plans.parts import Leaf, Part
from ldpaudit.plans.plan import Origin, Plan
from tests.plans.asking_plans import counting_plan


def exact_chances(plan, question, monkeypatch):
    """By record and response, from putting every possible ticket through `respond`."""
    limits, chances = [], []

    def every_ticket(limit, count, _):
        limits.append(limit)
        return np.arange(count) % limit

    monkeypatch.setattr(module, "draw_below", every_ticket)
    for x in [*range(len(plan.questions.values)), None, -7]:
        plan.respond([{"x": x}], questions=[question])
        total = limits[-1]
        sent = plan.respond(pd.DataFrame({"x": [x] * total}), questions=[question] * total)[:, 0]
        counts = np.bincount(sent, minlength=len(set(question)))
        chances.append([Fraction(int(count), total) for count in counts])
    return chances


@pytest.mark.parametrize("seed", range(12))
def test_no_question_tells_two_records_apart_by_more_than_epsilon(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    cells, classes, other = (int(rng.integers(2, top)) for top in (7, 40, 6))
    true = other + int(rng.integers(30))
    plan = counting_plan(cells, tuple(range(classes)), weights=(true, other))
    letters = list(plan.questions.letters)
    strange = [*letters[:2], "A", "0", " ", "\0", "\u0301", "\ud800", "😀", chr(97 + 26)]
    ratios = set()
    for pool, length in product(
        [letters[-2:], letters, letters, strange], [0, 1, cells, cells + 1]
    ):
        question = "".join(pool[i] for i in rng.integers(len(pool), size=length))
        if length not in (1, cells) or set(question) - set(letters):
            with pytest.raises(InputError, match="position 0"):
                plan.respond([{"x": 0}], questions=[question])
            continue
        by_response = zip(*exact_chances(plan, question, monkeypatch), strict=True)
        ratios |= {max(chances) / min(chances) for chances in by_response}
    assert max(ratios) == Fraction(true, other)
    assert max(ratios) <= math.exp(plan.epsilon_total)


@pytest.mark.parametrize("seed", [0, None])
def test_responses_have_the_chances_of_the_weights(seed):
    plan, count = counting_plan(4, ("x", "y", "z", "unused")), 20_000
    responses = plan.respond([{"x": 2}] * count, seed, questions=["ccba"] * count)
    shares = pd.Series(plan.decide(["ccba"] * count, responses)).value_counts(normalize=True)
    assert shares.to_dict() == pytest.approx({"x": 1 / 11, "y": 9 / 11, "z": 1 / 11}, abs=0.017)


def test_who_is_asked_follows_the_shares_the_class_weights_and_the_cut():
    classes, shares = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]]), [0, 0.1]

    def texts(**keys):
        return counting_plan(shares=[*shares, 0.4, 0.5], **keys).questions.texts(classes)

    assert texts(cut=1) == ["a", "baaa", "abaa", "aabb"]
    assert texts(cut=0.85) == ["a", "a", "a", "b"]
    assert texts(cut=0.85, class_weights=[1, 5]) == ["a", "a", "abaa", "b"]


def test_classes_beyond_the_alphabet_keep_their_order():
    plan = counting_plan(3, tuple(range(30)))
    (question,) = plan.questions.texts(np.array([[29, 25, 26]]))
    assert question == "\u4e03z\u4e00"
    table = pd.DataFrame({"question": [question] * 3, "response_0": [0, 1, 2]})
    assert plan.decide(table["question"], table).tolist() == [25, 26, 29]


@pytest.mark.parametrize("classes", [2, 3, 20_000])
@pytest.mark.parametrize("epsilon", [0.01, math.log(9), 2, 8.123456789])
def test_weights_spend_just_under_the_epsilon_asked_for(epsilon, classes):
    plan = counting_plan(2, tuple(range(classes)), weights=module.answer_weights(epsilon, classes))
    assert epsilon - 1e-5 < plan.epsilon_total <= epsilon


@pytest.mark.parametrize(
    ("questions", "responses", "words"),
    [
        (["a", "abba"], [1, 1], "response at position 0"),
        (["a", "abba"], [0, 2], "index 1"),
        (["a", "abba"], [0, None], "index 1"),
        (["a", None], [0, 0], "question at position 1"),
        (["a", "abca"], [0, 0], "question at position 1"),
        (["a"], [0, 0], "one for each row"),
        ("ab", [0, 0], "as a list"),
        (None, [0], "as a list"),
        (pd.Series(["a", "abba"]), pd.Series([1, 0], [1, 0]), "another order"),
    ],
)
def test_malformed_questions_and_responses_are_refused(questions, responses, words):
    with pytest.raises(InputError, match=words):
        counting_plan().decide(questions, responses)


def test_each_kind_of_plan_refuses_the_calls_of_the_other():
    asking, rows = counting_plan(), [{"x": 1}]
    fixed = Plan.of(asking.columns, [Part.of(["x"], Leaf(cell=0), rows, [[1]])], Origin())
    for words, call in [
        ("needs values", lambda: asking.decode([0])),
        ("needs values", lambda: asking.randomise(rows)),
        ("Give `questions`", lambda: asking.respond(rows)),
        ("is a fixed plan", lambda: fixed.respond(rows, questions=["a"])),
        ("is a fixed plan", lambda: fixed.decide(["a"], [0])),
        ("is a fixed plan", lambda: fixed.ask(len, rows)),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    assert "questions" not in fixed.to_dict()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("weights", [10, 1], "but spends"),
        ("weights", [1, 9], "comes first"),
        ("weights", [9, 0], "greater than or equal to 1"),
        ("weights", [2**32, 2**31], "at most 2"),
        ("classes", ["no", "no"], "must differ"),
        ("classes", ["no"], "at least 2"),
        ("shares", [1], "one in `shares`"),
        ("cells", {"cell": 0}, "each row of `values`"),
        ("values", [{"x": 4}] * 4, "outside the domain"),
        ("values", [{"x": 0}] * 4097, "at most 4096"),
        ("cut", 1.5, "less than or equal to 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused(key, value, words, tmp_path):
    plan = counting_plan()
    file = plan.save(tmp_path)
    assert load_plan(file) == plan
    stored = plan.to_dict()
    stored["questions"][key] = value
    file.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=words):
        load_plan(file)
