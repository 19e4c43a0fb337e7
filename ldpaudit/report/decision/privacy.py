"""What the verdict covers, what is sent, and what that leaves unprotected."""

import math
from collections.abc import Sequence

from ldpaudit.gate.stored_gaps import unprotected_gaps
from ldpaudit.mechanisms.plans.plan import Plan
from ldpaudit.report.decision.topic import Topic, brief, some
from ldpaudit.report.plan_words import sent_words
from ldpaudit.report.rounding import delta_after
from ldpaudit.report.sections.privacy import observer_odds
from ldpaudit.schema.candidates import Candidate, TrainingCandidate
from ldpaudit.schema.result import PROXY, SURE_PROXY, Audit
from ldpaudit.text import counted


def _collected(candidate: Candidate) -> list[str]:
    return [name for name, epsilon in candidate.epsilon_by_column.items() if epsilon]


def total_words(candidate: Candidate) -> str:
    delta = delta_after(" and ", candidate.delta_total)
    return f"a total ε of {candidate.epsilon_total:.4g}{delta}"


def _way(candidate: Candidate) -> str:
    if not (names := _collected(candidate)):
        return "no private column collected"
    by = brief(candidate.numbered_mechanism)
    if candidate.plan:
        plan = Plan.model_validate(candidate.plan)
        by = f"plan {plan.hash[:8]}"
        if others := [name for name in names if name not in plan.columns]:
            names = [name for name in names if name not in others]
            names, by = (names, f"{by} and {some(others)} by rr") if names else (others, "rr")
    return f"{some(names)} randomised by {by}, at {total_words(candidate)} per person"


def _ways(candidates: Sequence[Candidate]) -> str:
    dearest = max(candidates, key=lambda own: own.epsilon_total)
    if len(candidates) == 1:
        return _way(dearest)
    return f"any of {len(candidates)} ways to randomise, up to {_way(dearest)}"


def covered(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    heading = "What may be approved" if audit.verdict == "pass" else "What was judged"
    if not judged:
        return Topic(heading, ["Nothing: no check counts."])
    inferring, training = ([c for c in judged if c.stage == s] for s in ("inference", "training"))
    model = f"{brief(audit.setup.model, 64)}, predicting {brief(audit.setup.label)}"
    sentences = [f"Using {model}, with {_ways(inferring)}."] if inferring else []
    serves = {c.serve for c in training if isinstance(c, TrainingCandidate)}
    served = serves == {"private"}
    if training:
        action = f"Training{' and using' * served} {'it' if inferring else model + ','}"
        sentences.append(f"{'Apart from that: ' * bool(inferring)}{action} with {_ways(training)}.")
    for name, epsilon in audit.setup.already_randomised.items():
        sentences.append(f"Figures are estimates for the true {brief(name)}, which was randomised.")
        if name in audit.setup.private:
            spent = (c.epsilon_by_column[name] for c in inferring if not c.plan)
            sentences.append(
                f"The candidate rr with ε = {epsilon:g} for it is the deployed system."
                if any(math.isclose(own, epsilon) for own in spent)
                else f"The deployed system, rr with ε = {epsilon:g} for it, was not judged."
            )
    more = [] if training else ["The model stays as it was trained, without noise."]
    if not inferring and "private" not in serves:
        more = ["It is assumed to be used on clean data."]
    return Topic(heading, sentences, more)


def sent(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    dearest = max(judged, key=lambda own: own.epsilon_total)
    names, odds = _collected(dearest), observer_odds(judged, audit.setup)
    what = (
        f"a randomised {some(names)}, which may be the true value" if names else "nothing private"
    )
    if dearest.plan:
        plan = Plan.model_validate(dearest.plan)
        others = [name for name in names if name not in plan.columns]
        what = sent_words(plan, some) + (f", and a randomised {some(others)}" if others else "")
    sentences = [f"A person's device sends {what}."]
    # ε bounds what the response tells, and nothing that the other inputs tell.
    exposed = [e.column for e in audit.exposure if e.score >= SURE_PROXY and e.column in names]
    if kept := [name for name in names if name not in exposed]:
        about = f"For {some(kept)}, an" if exposed else "An"
        sentences.append(
            f"{about} observer's odds between two people move by at most {odds.text}: "
            f"{odds.detail}."
        )
    if exposed:
        sentences.append(f"No odds are promised for {some(exposed)}.")
    times, again = audit.collections or 1, "Each further collection spends that ε again."
    if dearest.plan and not others:
        again = (
            f"The plan's client draws {counted(plan.collections, 'response')} for a person, and "
            "then repeats the last. A lost store or another device spends that ε again."
        )
    if names and times > 1:
        total = times * dearest.epsilon_total
        sentences.append(f"That is for one collection: {times:,} of them spend ε = {total:.4g}.")
        return Topic("What is sent", sentences, [again] if dearest.plan else [])
    return Topic("What is sent", sentences, [again] if names else [])


def unprotected(audit: Audit, judged: Sequence[Candidate]) -> Topic:
    setup, sentences, more = audit.setup, [], []
    # The columns that make groups are those that a reviewer will ask about.
    grouped = {name for own in judged[0].groupings.values() for name in own.columns}
    if others := sorted(setup.unprotected, key=lambda name: name not in grouped):
        sentences.append(f"The model's {counted(len(others), 'other input')}: {some(others, 3)}.")
    for verb, low, high in (("give", SURE_PROXY, math.inf), ("partly give", PROXY, SURE_PROXY)):
        if exposed := [e.column for e in audit.exposure if low <= e.score < high]:
            sentences.append(f"They {verb} away {some(exposed, 3)}.")
    trained = [own for own in judged if own.stage == "training"]
    used = [*setup.private, setup.label]
    if bare := [n for n in used if any(n not in own.epsilon_by_column for own in trained)]:
        sentences.append(f"In {'some ' * (len(trained) > 1)}training, also {some(bare, 3)}.")
    gaps = any(unprotected_gaps(candidate, setup) for candidate in judged)
    sentences.append(f"Who answered and who did not{', and which values are missing' * gaps}.")
    if len(trained) < len(judged):
        more.append("What the model has already learnt.")
    return Topic("Not protected", sentences, more)
