"""The training stage's trainer, its candidates, and the correction that each gets."""

import math
from itertools import product

from ldpaudit.attach.subject import Subject
from ldpaudit.errors import InputError, Problems, listing
from ldpaudit.mechanisms.rule_set import Budget
from ldpaudit.models.preprocessing import PreprocessedModel
from ldpaudit.models.torch.adapter import TorchModel
from ldpaudit.schema.options import Serve, Setting
from ldpaudit.schema.settings import Training
from ldpaudit.training import collection as reconstruction
from ldpaudit.training.collection import Collection, sweeps
from ldpaudit.training.runs import Condition
from ldpaudit.training.tabular import TabularTrainer
from ldpaudit.training.trainer import Trainer

NO_TRAINING_SET = (
    "Training is asked for, but there is no training set. Give one as `train`, or set `enabled` "
    "to false for training."
)


def plan_training(
    subject: Subject, options: Training, budget: Budget, *, with_inference: bool = False
) -> tuple[Trainer, list[Condition]]:
    if subject.train is None:
        raise InputError(NO_TRAINING_SET)
    trainer, problems, conditions = trainer_for(subject, options), Problems(), []
    for setting in options.settings:
        served = options.served(setting, with_inference=with_inference)
        with problems.collect():
            for rule_sets in sweeps(subject, setting, options, budget):
                collection = Collection(subject.train, subject.label, rule_sets[0])
                # One fit serves both kinds of test rows, where they get the same correction.
                serves: dict[str, dict[Serve, None]] = {}
                for choice, serve in product(options.correction, served):
                    correction = _resolve(choice, collection, setting, serve, trainer)
                    serves.setdefault(correction, {})[serve] = None
                conditions += [
                    Condition(setting, correction, rule_set, tuple(serve))
                    for correction, serve in serves.items()
                    for rule_set in rule_sets
                ]
    problems.raise_if_any()
    return trainer, conditions


def trainer_for(subject: Subject, options: Training) -> Trainer:
    model = subject.model
    inner = model.inner if isinstance(model, PreprocessedModel) else model
    if isinstance(inner, TorchModel) and not model.recipe:
        from ldpaudit.training.torch.trainer import TorchTrainer

        return TorchTrainer(subject, options)
    if keys := options.torch_keys:
        trained = "a recipe" if model.recipe else model.description
        raise InputError(
            f"The training keys {listing(keys)} are for torch modules, and would have no effect "
            f"on {trained}. Leave them out."
        )
    if reason := model.why_not_retrainable():
        raise InputError(
            f"A training set is given, but the model cannot be retrained: {reason}. Give a "
            "scikit-learn, LightGBM or XGBoost estimator or a torch module, give a `recipe` (in a "
            "config, under [model]), leave `train` out, or set `enabled` to false for training."
        )
    return TabularTrainer(subject)


def _why_no_reconstruction(collection: Collection) -> str | None:
    if collection.drawn_rules:
        return (
            f"`reconstruct` inverts randomized response column by column, and "
            f"`{collection.rule_set.mechanism}` is not that"
        )
    if not all(column.response.epsilon for column in collection.columns):
        return "a column that is not collected cannot be reconstructed"
    return None


def _resolve(
    choice: str, collection: Collection, setting: Setting, serve: Serve, trainer: Trainer
) -> str:
    obstacle = _why_no_reconstruction(collection)
    if choice == "reconstruct" and obstacle:
        raise InputError(f"correction: {obstacle}. Use `auto`.")
    if choice == "auto":
        # A model that will get noisy features must learn how little to trust them.
        gets_noise = serve == "private" and setting != "labels"
        if not obstacle and not gets_noise and reconstruction.is_dense(collection):
            return "reconstruct"
        choice = "none" if trainer.why_no_forward else "forward"
    if choice == "forward" and setting == "features":
        return "none"  # With true labels, the forward loss is the plain one.
    if choice == "forward" and trainer.why_no_forward:
        raise InputError(
            f"correction: `forward` does not apply to this model: {trainer.why_no_forward}. It "
            "serves torch, LightGBM and logistic regression. Use `auto`."
        )
    cells = math.prod(collection.shape) if choice == "reconstruct" else 0
    if cells > reconstruction.MOST_CELLS:
        size = f"{cells:,}" if cells < 10**18 else f"about 10^{math.log10(cells):.0f}"
        raise InputError(
            f"correction: `reconstruct` needs {size} cells in the setting {setting!r}, over "
            f"the limit of {reconstruction.MOST_CELLS:,}. Use `auto`, or fewer `levels`."
        )
    return choice
