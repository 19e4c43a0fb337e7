"""What the runs themselves show about how far the training figures can be trusted."""

from collections.abc import Iterator, Sequence

import numpy as np

from ldpaudit.attach.subject import Subject
from ldpaudit.mechanisms.encodings import ENCODINGS
from ldpaudit.mechanisms.registry import MECHANISMS
from ldpaudit.metrics import intervals
from ldpaudit.metrics.tally import CORRECT, Predictions
from ldpaudit.schema.candidates import TrainingCandidate
from ldpaudit.schema.findings import Finding, FindingKind
from ldpaudit.schema.settings import Training
from ldpaudit.stage import ONLY_RR, OWN_MECHANISM, tally_of
from ldpaudit.training.runs import Condition, Run

_FEW_RUNS = 10
_SWAMPED = 0.25
_ACCURACY_GAP = 0.02

_BASELINE_DIFFERS = FindingKind(
    "baseline_differs",
    f"The retrained copy differs from your model by over {_ACCURACY_GAP} in accuracy, or on over "
    "10% of rows. It is serious where that gap in accuracy is sure",
    lambda sure, **_: "serious" if sure else "warning",
    "A copy trained on the clean training set has accuracy {retrained:.3f}, the model handed in "
    "{given:.3f}, and they agree on {agreement:.1%} of test rows. The training figures describe "
    "the copy. Check that the training set is the model's own. If the model was fitted in another "
    "way, as with sample weights, give a `recipe` that repeats it, or for a torch module `fit`.",
)
_TOO_FEW_RUNS = FindingKind(
    "few_runs",
    f"Under {_FEW_RUNS} training runs",
    "warning",
    "Each training candidate has only {runs} run(s). An outcome that none of them met is not in "
    "the intervals; use {least} or more.",
)
_ONE_CLASS = FindingKind(
    "one_class_runs",
    "Runs were left with a single class",
    "warning",
    "With {candidate}, {count} of {runs} runs were left with one class. Each counts as a model "
    "that always predicts it.",
)
_RECONSTRUCTION_SWAMPED = FindingKind(
    "reconstruction_swamped",
    "Noise swamps the reconstruction",
    "warning",
    "With {candidate}, noise swamps the reconstruction: the negative counts that were set to zero "
    "add up to {negative_share:.3g} times the rows. Compare the correction `none`.",
)
_NOT_CONVERGED = FindingKind(
    "not_converged",
    "Fits stopped before they converged",
    "info",
    "With {candidate}, fitting stopped before it converged in {count} of {runs} runs.",
)
_OWN_WEIGHTS = FindingKind(
    "own_weights",
    "Runs start from the module's own weights, and ε does not protect what those learnt",
    "serious",
    "Every run starts from the module's own weights. What they learnt from these people's true "
    "data is not protected by ε, and makes the loss from randomising look smaller. Set `weights` "
    'to "fresh", or accept this finding if they were trained on other people.',
)
_OWN_FIT = FindingKind(
    "own_fit",
    "Your function did the training, and the audit cannot see what it used",
    "info",
    "The copies were trained by the user's own function. The audit cannot see whether it used "
    "other data, or chose among models by their test score.",
)
_NO_GAIN = FindingKind(
    "no_gain",
    "With noise at both ends, candidates are not surely more accurate than not collecting the "
    "private columns at all",
    "warning",
    lambda candidates, without, best: (
        f"Refitted with the private columns not collected, the model has accuracy {without:.3f} at "
        f"ε = 0. These are not surely more accurate, and reach {best:.3f} at best, so nothing "
        f"shows that their ε buys anything: {'; '.join(candidates)}."
    ),
)
_LABELS_SERVED = FindingKind(
    "labels_served_clean",
    "The setting `labels` randomises no input, so its served rows are clean whatever `serve` is",
    "warning",
    "The setting labels randomises no input, so what it calls served private is scored on the "
    "clean test rows. The settings features and both have noise at both ends.",
)
RANDOM_WITHOUT = FindingKind(
    "without_random_values",
    "The model refuses constant columns, so `without` has random values in their place",
    "warning",
    "The model could not be refitted with constants in the private columns, so the baseline "
    "without them has random values there. That may lower it, and flatter the gains. {error}",
)
NEWTON_IN_DOUBT = FindingKind(
    "newton_in_doubt",
    "Newton's method might not have predicted as the estimator does, so the estimator was fitted",
    "info",
    "In some runs the faster solver for logistic regression might not have predicted as the "
    "model's own does, so the model's own was used. That costs time only.",
)


def own_mechanisms(conditions: Sequence[Condition]) -> list[str]:
    rules = (rule for c in conditions for rule in c.rule_set.numeric.values() if rule.epsilon)
    return sorted({rule.mechanism.name for rule in rules} - MECHANISMS.keys())


def no_gain(
    candidates: Sequence[TrainingCandidate], without: TrainingCandidate
) -> Iterator[Finding]:
    if idle := [candidate for candidate in candidates if candidate.lacks_gain]:
        yield _NO_GAIN(
            candidates=[candidate.name for candidate in idle],
            without=without.accuracy.private.value,
            best=max(candidate.accuracy.private.value for candidate in idle),
        )


def option_findings(
    subject: Subject, options: Training, conditions: Sequence[Condition]
) -> Iterator[Finding]:
    yield from (OWN_MECHANISM(mechanism=name) for name in own_mechanisms(conditions))
    if set(options.mechanisms) - {"rr", *ENCODINGS} and not subject.numeric:
        yield ONLY_RR()
    if any("private" in c.serve and not c.serves_noise for c in conditions):
        yield _LABELS_SERVED()
    if options.weights == "own":
        yield _OWN_WEIGHTS()
    if options.fit:
        yield _OWN_FIT()


def baseline_findings(subject: Subject, runs: Sequence[Run], alpha: float) -> Iterator[Finding]:
    copies = np.array([run.predictions for run in runs])
    paired = Predictions.of_runs(np.broadcast_to(subject.clean, copies.shape), copies)
    correct = tally_of(subject, paired).everyone.by_group(CORRECT)
    gap = intervals.change(correct, alpha).absolute()
    agreement = (copies == subject.clean)[:, subject.reported].mean()
    if gap.value[0] > _ACCURACY_GAP or agreement < 0.9:
        yield _BASELINE_DIFFERS(
            retrained=correct.private_mean[0],
            given=correct.clean_mean[0],
            agreement=agreement,
            sure=gap.lower[0] >= _ACCURACY_GAP,
        )
    if len(runs) < _FEW_RUNS:
        yield _TOO_FEW_RUNS(runs=len(runs), least=_FEW_RUNS)
    yield from run_findings("the clean baseline", runs)


def run_findings(candidate: str, runs: Sequence[Run]) -> Iterator[Finding]:
    if count := sum(run.one_class for run in runs):
        yield _ONE_CLASS(candidate=candidate, count=count, runs=len(runs))
    if (negative := np.mean([run.negative_share for run in runs])) > _SWAMPED:
        yield _RECONSTRUCTION_SWAMPED(candidate=candidate, negative_share=negative)
    if count := sum(not run.converged for run in runs):
        yield _NOT_CONVERGED(candidate=candidate, count=count, runs=len(runs))
    yield from dict.fromkeys(finding for run in runs for finding in run.findings)
