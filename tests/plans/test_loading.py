import contextlib
import json
import math

import numpy as np
import pytest

import ldpaudit
from tests.plans.random_plans import plan_with, random_plan, spent


def cut(at, yes, no):
    return {"column": "a", "at_most": at, "missing": "no", "yes": yes, "no": no}


def sound():
    columns = {"a": {"range": [0, 9]}, "b": {"categories": ["x", "y"]}}
    tree = cut(4, {"cell": 0}, {"cell": 1})
    return plan_with(columns, (["a"], tree, [[3, 1], [1, 3]]), (["b"], {"cell": 0}, [[1]]))


def chain(depth):
    node = {"cell": 1}
    for at in range(depth):
        node = cut(-at, {"cell": 0}, node)
    return node


def changed(stored, path, value):
    inner = stored
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return stored


@pytest.fixture
def load(tmp_path):
    def load(content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "plan.json").write_bytes(content)
        return ldpaudit.load_plan(tmp_path / "plan.json")

    return load


def test_the_total_is_worked_out_again(load):
    assert load(sound()).epsilon_total == pytest.approx(math.log(3), abs=1e-7)
    assert load(json.dumps(sound()).encode("utf-8-sig")).hash == load(sound()).hash
    assert load(changed(sound(), ("parts", 0, "cells"), chain(48)))


FIRST = ("parts", 0)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("epsilon_total",), 1.0986, "claims a total ε of 1.0986, but spends 1.0986123"),
        (("epsilon_total",), math.nan, "finite"),
        (("epsilon_total",), "2", "epsilon_total"),
        (("format_version",), 3, "Upgrade"),
        (("format_version",), 2, "2 has `questions` only"),
        (("format_version",), 1.0, "1.0, which is not written as a whole number"),
        (("code",), "import os", "at code"),
        (("parts",), [], "exactly one part"),
        (("columns", "c"), {"range": [0, 1]}, "'c' must be in `columns` and in exactly one part"),
        (("columns", "a"), {"range": [9, 0]}, "the lower one first"),
        (("columns", "a"), {}, "a column has a `range`"),
        (("columns", "b", "categories"), [2**60, 2**60 + 1], "could not tell"),
        (("columns", "b", "categories"), ["x", "x"], "each once"),
        (("columns", "b", "categories"), ["x", 10**400], "finite numbers"),
        (("columns", "b", "categories"), ["x", "\ud800"], "surrogates"),
        (("parts", 1, "columns"), ["b", "a"], "'a' must be"),
        ((*FIRST, "weights"), [[4, 0], [1, 3]], "greater than or equal to 1"),
        ((*FIRST, "weights"), [[2.5, 1.5], [1, 3]], "integer"),
        ((*FIRST, "weights"), [[3, 1], [30, 10]], "same sum"),
        ((*FIRST, "weights"), [[2**32, 1], [1, 2**32]], "at most 2\\^32"),
        ((*FIRST, "weights"), [[3, 1], [4]], "one weight for each response"),
        ((*FIRST, "weights"), [[3, 1]], "each row of `weights`"),
        ((*FIRST, "weights"), [[3, 1]] * 3, "each row of `weights`"),
        ((*FIRST, "responses"), [{"a": 1}, {"a": 10}], "outside the domain"),
        ((*FIRST, "responses"), [{"a": 1}, {}], "a value for each"),
        ((*FIRST, "cells", "column"), "b", "not among its columns"),
        ((*FIRST, "cells", "among"), ["x"], "does not fit"),
        ((*FIRST, "cells", "at_most"), math.inf, "finite"),
        ((*FIRST, "cells", "yes"), cut(5, {"cell": 0}, {"cell": 1}), "no record can reach"),
        ((*FIRST, "cells"), chain(49), "over 48 questions deep"),
        ((*FIRST, "cells"), chain(400), "deep"),
    ],
    ids=lambda value: str(value)[:24].encode("ascii", "replace").decode(),
)
def test_a_wrong_plan_is_refused(load, path, value, words):
    with pytest.raises(ldpaudit.InputError, match=words):
        load(changed(sound(), path, value))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "not sound JSON"),
        (lambda: json.dumps(sound()).encode()[:-9], "not sound JSON"),
        (lambda: b"\x80\x04\xff", "not sound JSON"),
        (lambda: b"[" * 200_000, "not sound JSON"),
        (lambda: b'{"parts": [], "parts": []}', "a key twice"),
        (lambda: b"[1]", "not a plan"),
        (lambda: b" " * 16_000_001, "over 16 MB"),
        (
            lambda: plan_with({"a": {"range": [0, 1]}}, (["a"], {"cell": 0}, [[1] * 1001] * 1000)),
            "over 1,000,000 weights",
        ),
    ],
)
def test_a_damaged_or_oversized_file_is_refused(load, content, words):
    with pytest.raises(ldpaudit.InputError, match=words):
        load(content())


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(ldpaudit.InputError, match=r"plan\.json cannot be read"):
        ldpaudit.load_plan(tmp_path)


def test_any_changed_value_is_refused_or_accounted_for(load):
    def paths(value, path=()):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield (*path, key)
                yield from paths(value[key], (*path, key))

    rng, opened = np.random.default_rng(0), 0
    values = [None, True, -1, 0, 7, 0.5, 10**400, 1e308, "", "a", [], {}, [[]], {"cell": 0}]
    for seed in range(10):
        text = random_plan(seed).to_json()
        places = list(paths(json.loads(text)))
        for _ in range(40):
            path, value = places[rng.integers(len(places))], values[rng.integers(len(values))]
            stored = changed(json.loads(text), path, value)
            with contextlib.suppress(ldpaudit.InputError):
                plan = load(stored)
                assert spent(plan) <= min(plan.epsilon_total, stored["epsilon_total"]) + 1e-6
                opened += 1
    assert 0 < opened < 200
