"""Which trainer fits a subject's model."""

from ldpaudit.errors import InputError
from ldpaudit.options import Training
from ldpaudit.subject import Subject
from ldpaudit.training.tabular import TabularTrainer
from ldpaudit.training.trainer import Trainer


def trainer_for(subject: Subject, options: Training) -> Trainer:
    if reason := subject.model.why_not_retrainable():
        raise InputError(
            f"A training set is given, but the model cannot be retrained: {reason}. Give a "
            "scikit-learn, LightGBM or XGBoost estimator, name a `recipe` under [model], leave "
            "`train` out, or set `enabled` to false for training."
        )
    return TabularTrainer(subject)
