"""The clients of a plan that asks: no question, and no series of them, spends more than it may."""

import math
import random
import runpy
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from ldpaudit import Plan
from ldpaudit.clients.export import export
from tests.clients.running import asking, attempt, in_node, survey

pytestmark = pytest.mark.quick


def python_calls(folder, sessions):
    """Run each session's calls on one store. A call has a record, period, question and tickets.

    A session gives each call's response or error with the tickets that it used, and the store.
    """
    respond, done = runpy.run_path(folder / "plan.py")["respond"], []
    limits = []
    for stored, calls in sessions:
        store, found = dict(stored), []
        for record, period, question, tickets in calls:

            def randbelow(limit, tickets=tickets):
                limits.append(limit)
                return tickets[0] % limit

            limits.clear()
            respond.__globals__["secrets"] = SimpleNamespace(randbelow=randbelow)
            found.append([attempt(respond, record, store, period, question), len(limits)])
        done.append([found, store])
    return done


def javascript_calls(folder, sessions):
    script = """
    const { respond } = await import(given[0]);
    return given[1].map(([stored, calls]) => {
      const store = new Map(Object.entries(stored));
      const found = calls.map(([record, period, question, tickets]) => {
        let used = 0;
        globalThis.crypto.getRandomValues = (word) => { word[0] = tickets[used++]; };
        return [attempt(() => respond(record, store, period, question)), used];
      });
      return [found, Object.fromEntries(store)];
    });
    """
    return in_node(script, [(folder / "plan.mjs").as_uri(), sessions])


both_clients = pytest.mark.parametrize("run", [python_calls, javascript_calls])
RECORDS = [{"x": cell} for cell in range(4)]


def any_questions(plan, count):
    """Questions of four cells from a server that keeps to the rules only now and then."""
    rng, letters = random.Random(0), plan.questions.letters
    odd = ["A", "0", " ", "\n", "\0", "`", "{", "\u4dff", chr(ord(letters[-1]) + 1), "😀", "\ud83d"]
    questions = [None, 7, True, list("abab"), {"length": 4}, "", "ab" * 100_000, "ab😀", "aaaa"]
    while len(questions) < count:
        pool = rng.sample(letters, min(len(letters), rng.randint(1, 9)))
        pool += rng.sample(odd, rng.choice([0, 0, 0, 2]))
        questions.append("".join(rng.choices(pool, k=rng.choice([1, 2, 3, 5, *[4] * 12]))))
    return questions


@both_clients
@pytest.mark.parametrize("classes", [2, 30])
def test_no_question_tells_two_records_apart_by_more_than_epsilon(run, classes, tmp_path):
    # With these weights every total divides 60, so 60 tickets in a row give the exact chances.
    plan = asking(classes=classes, weights=(3, 1))
    export(plan, tmp_path)
    questions = any_questions(plan, 80)
    tickets = {at: range(60 if len(str(q)) < 99 else 1) for at, q in enumerate(questions)}
    sessions = [
        ({}, [(record, None, question, [ticket])])
        for at, question in enumerate(questions)
        for record in RECORDS
        for ticket in tickets[at]
    ]
    done, kinds = iter(run(tmp_path, sessions)), Counter()
    for at, question in enumerate(questions):
        by_record = [[next(done) for _ in tickets[at]] for _ in RECORDS]
        sent = [[found[0][0] for found, _ in calls] for calls in by_record]
        if isinstance(attempt(plan.questions.read, [question], 1), str):  # The library refuses it.
            assert all(calls == [[[[sent[0][0], 0]], {}]] * len(calls) for calls in by_record)
            assert "plan.ask" in sent[0][0]
            assert len(sent[0][0]) < 150
            kinds["refused"] += 1
            continue
        counts = np.array([np.bincount(np.ravel(responses)) for responses in sent])
        assert (counts.max(axis=0) <= 3 * counts.min(axis=0)).all()
        assert math.log(3) <= plan.epsilon_total
        in_turn = SimpleNamespace(integers=lambda limit, size: np.arange(size) % limit)
        for cell, row in enumerate(counts):
            by_library = plan.questions.draw([question] * 60, np.full(60, cell), in_turn)
            assert row.tolist() == np.bincount(by_library).tolist()
            likeliest = plan.decide([question], [row.argmax()])[0]
            assert plan.questions.letters[likeliest] == question[cell % len(question)]
        kinds[counts.shape[1]] += 1
    assert kinds.keys() == {"refused", *range(1, min(classes, 4) + 1)}


@both_clients
def test_the_largest_weights_are_drawn_exactly(run, tmp_path):
    export(asking(classes=4, weights=(5 * 2**29, 2**29)), tmp_path)
    for_cell_1 = {"abaa": [1, 6], "dbad": [1, 6, 7], "badc": [5, 6, 7, 8]}
    for question, ends in for_cell_1.items():
        edges = [ticket for end in ends for ticket in (end * 2**29 - 1, end * 2**29)][:-1]
        calls = [({}, [(RECORDS[1], None, question, [ticket])]) for ticket in [0, *edges]]
        sent = [found[0] for found, _ in run(tmp_path, calls)]
        assert sent == [[[at // 2], 1] for at in range(2 * len(ends))]


def test_javascript_draws_again_past_the_last_full_round_of_the_total(tmp_path):
    export(asking(classes=3, weights=(3, 1)), tmp_path)
    words = [[2**32 - 2, 0], [2**32 - 1, 0]]  # 2^32 leaves 1 when it is divided by 5.
    done = javascript_calls(tmp_path, [({}, [(RECORDS[0], None, "abca", w)]) for w in words])
    assert [found[0] for found, _ in done] == [[[2], 1], [[0], 2]]


@both_clients
@pytest.mark.parametrize("collections", [1, 3])
def test_no_series_of_questions_and_periods_gets_more_draws(run, collections, tmp_path):
    export(asking(classes=4, weights=(3, 1), collections=collections), tmp_path)
    rng = random.Random(collections)
    choices = [RECORDS, [None, 1, "1", "__proto__", "abcd"], ["abcd", "dcba", "abab", "c", "abc"]]
    series = [
        [(*map(rng.choice, choices), [rng.randrange(60)]) for _ in range(25)] for _ in range(40)
    ]
    done = run(tmp_path, [({}, calls) for calls in series])
    for calls, (found, _) in zip(series, done, strict=True):
        drawn = {}
        for (_, period, question, _), (sent, used) in zip(calls, found, strict=True):
            pair = (str(period), question)
            assert used == (len(question) == 4 and pair not in drawn and len(drawn) < collections)
            if used:
                drawn[pair] = sent
            earlier = [response for (_, asked), response in drawn.items() if asked == question]
            if earlier:
                assert sent == drawn.get(pair, earlier[-1])
            else:
                assert (
                    sent == [0] if question == "c" else "Send nothing" in sent or "1 or 4" in sent
                )
        assert len(drawn) == collections


@both_clients
def test_a_store_serves_both_clients_and_damage_is_no_new_draw(run, tmp_path):
    export(asking(classes=30, collections=2), tmp_path)
    call = (RECORDS[0], None, "a一a一", [0])
    ((((sent, _),), store),) = run(tmp_path, [({}, [call])])
    for client in (python_calls, javascript_calls):
        assert client(tmp_path, [(store, [({}, *call[1:])])]) == [[[[sent, 0]], store]]
    damaged = ['[["",[0]]]', '[["",[2],"abab"]]', '[["",[0],"ab"]]', '[["",[0],null]]']
    for ((message, used),), _ in run(
        tmp_path, [(dict.fromkeys(store, d), [call]) for d in damaged]
    ):
        assert ("damaged" in message, used) == (True, 0)


def test_python_touches_nothing_for_a_question_that_is_malformed_or_asks_nothing(tmp_path):
    def touched(*_):
        raise AssertionError("It was used.")

    methods = [
        "__len__",
        "__iter__",
        "__getitem__",
        "__contains__",
        "__eq__",
        "__str__",
        "__repr__",
    ]
    traps = dict.fromkeys([*methods, "__bool__", "__setitem__", "get", "keys"], touched)
    trap, text = type("Trap", (), traps)(), type("Text", (str,), traps)("abab")
    export(asking(), tmp_path)
    respond = runpy.run_path(tmp_path / "plan.py")["respond"]
    for question in (trap, text, np.str_("abab"), b"abab", "abaz", "a" * 10**7):
        assert "plan.ask" in attempt(respond, trap, trap, None, question)
    assert respond(trap, trap, question="b") == respond(trap, trap, question="bbbb") == [0]


def test_javascript_touches_nothing_for_a_question_that_is_malformed_or_asks_nothing(tmp_path):
    export(asking(), tmp_path)
    script = """
    const { respond } = await import(given);
    const touched = () => { throw new Error("It was used."); };
    const trap = new Proxy({}, new Proxy({}, { get: () => touched }));
    const store = { getItem: touched, setItem: touched };
    const malformed = [trap, new String("abab"), Symbol(), 4n, undefined, "a".repeat(1e8)];
    return [...malformed, "b", "bbbb"].map((q) => attempt(() => respond(trap, store, null, q)));
    """
    *refused, short, plain = in_node(script, (tmp_path / "plan.mjs").as_uri())
    assert ["plan.ask" in message for message in refused] == [True] * 6
    assert short == plain == [0]


@both_clients
def test_the_client_of_a_fixed_plan_refuses_a_question(run, tmp_path):
    export(survey(), tmp_path)
    calls = [({"status": "ab", "income": 1}, None, question, [0, 0]) for question in ("a", "")]
    ((found, store),) = run(tmp_path, [({}, calls)])
    assert (["takes no question" in message for message, _ in found], store) == ([True] * 2, {})


def test_only_what_the_device_holds_changes_the_client_or_its_key(tmp_path):
    def exported(plan):
        written, _ = export(plan, tmp_path / plan.hash)
        key = runpy.run_path(written[0])["_PLAN"]["key"]
        return key, [path.read_bytes() for path in written if path.name != "server.py"]

    stored = asking().to_dict() | {"provenance": {"model": "another"}}
    stored["questions"] |= {"classes": ["secret", "hidden"], "class_weights": [1, 9], "cut": 0.6}
    stored["questions"] |= {"shares": [0.7, 0.1, 0.1, 0.1], "values": [{"x": 0.25}] * 4}
    assert Plan.model_validate(stored).hash != asking().hash
    assert exported(Plan.model_validate(stored)) == exported(asking())
    others = [asking(cells=5), asking(classes=3), asking(weights=(8, 1)), asking(collections=2)]
    assert len({exported(plan)[0] for plan in [asking(), *others]}) == 5
