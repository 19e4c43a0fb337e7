"""The server's side of a plan that asks: from a model and public inputs to questions."""

from collections.abc import Sequence
from typing import Any

from ldpaudit.data.columns import match
from ldpaudit.errors import InputError, listing
from ldpaudit.plans.questions import Questions


def check_classes(questions: Questions, classes: Sequence[Any]) -> None:
    """Refuse a model with a class that has no letter. It may lack some of the plan's classes."""
    positions = match(list(classes), questions.classes)
    if unknown := [label for label, at in zip(classes, positions, strict=True) if at < 0]:
        raise InputError(
            f"The model has the class(es) {listing(unknown)}, and the plan asks only about "
            f"{listing(questions.classes)}. Design a plan for this model."
        )
