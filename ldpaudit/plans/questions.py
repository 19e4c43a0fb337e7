"""The record of a plan that asks each person one question, and the arithmetic of its questions.

The server predicts a person's class in every cell of the private columns, and writes one letter for
each. The device finds the letter of its cell, and applies randomized response over the letters that
occur. Any two cells give a response one of the same two weights, out of the same total, so the ε
holds whatever the question is.

The classes are `a` to `z`, and then the characters from U+4E00 on. If only one class occurs, or one
has at least the share `cut` of the cells' shares times `class_weights`, the question is that
class's letter alone. Nobody is asked, and the response is 0.

Otherwise the possible answers are the question's different letters in rising order, and a response
is a position among them. With the weights 9 and 1, the question `aabc` and a record in the third
cell, the responses 0, 1 and 2 have the chances 1/11, 9/11 and 1/11.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from ldpaudit.errors import InputError
from ldpaudit.numerics import Bools, Floats, Ints
from ldpaudit.plans.columns import Frozen, Number, Value
from ldpaudit.plans.parts import MOST_WEIGHT, Node, Weight, draw_below, epsilon_of

MOST_CELLS = 4096
MOST_CLASSES = 20_000
"""So many letters are ordinary CJK characters, which every Unicode form leaves as they are."""
LEAST_SHARE = 1e-12


def answer_weights(epsilon: float, classes: int) -> tuple[int, int]:
    """The weights of the true answer and of each other, which spend just under ε, or exactly ε."""
    ratio = min(math.exp(min(epsilon, 30.0)), MOST_WEIGHT - classes + 1)
    other = max(1, int(MOST_WEIGHT / (ratio + classes - 1)) - 1)
    true = int(other * ratio)
    while true > other and epsilon_of([[true], [other]]) > epsilon:
        true -= 1
    return true, other


class Questions(Frozen):
    """How a plan that asks makes each person's question, and how a device answers it."""

    cells: Node
    values: tuple[dict[str, Value | None], ...] = Field(min_length=1, max_length=MOST_CELLS)
    """For each cell, the typical value of each column, which the model gets; null if missing."""
    shares: tuple[Annotated[Number, Field(ge=0, le=1)], ...]
    """For each cell, about what share of people are in it."""
    weights: tuple[Weight, Weight]
    """The weight of the true answer, and that of each other answer."""
    classes: Annotated[tuple[Value, ...], Field(min_length=2, max_length=MOST_CLASSES)]
    """The model's classes, in the order of their letters."""
    class_weights: tuple[Annotated[Number, Field(ge=1e-9, le=1e9)], ...]
    """For each class, what its share is multiplied by before it is compared with `cut`."""
    cut: Annotated[Number, Field(ge=0, le=1)]
    """A person is not asked if one class has this share. At 1, it must be the only class."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        true, other = self.weights
        if len(self.shares) != len(self.values):
            raise ValueError("every cell needs one entry in `values` and one in `shares`")
        if not len(self.class_weights) == len(set(self.classes)) == len(self.classes):
            raise ValueError("the classes must differ, and each needs one of `class_weights`")
        if true < other:
            raise ValueError("the true answer's weight comes first, and may not be the smaller")
        if true + other * (len(self.classes) - 1) > MOST_WEIGHT:
            raise ValueError("the weights of all classes together must be at most 2^32")
        return self

    @property
    def epsilon(self) -> float:
        return epsilon_of([[weight] for weight in self.weights])

    @cached_property
    def letters(self) -> str:
        """The character of each class. There are no digits, so no question looks like a number."""
        return "".join(chr(97 + i if i < 26 else 0x4E00 + i - 26) for i in range(len(self.classes)))

    def class_shares(self, classes: Ints) -> Floats:
        """Add up the cells' shares by row and class, given each row's class in every cell.

        A share is 0 only where the class does not occur. Each is added up in the order of the
        cells, so that a row falls on the same side of `cut` in any batch.
        """
        rows, width = len(classes), len(self.classes)
        places = classes + width * np.arange(rows)[:, None]
        shares = np.tile(np.maximum(self.shares, LEAST_SHARE), rows)
        return np.bincount(places.ravel(), shares, rows * width).reshape(rows, width).astype(float)

    def possible(self, class_shares: Floats) -> Bools:
        """Mark the classes that each row can be given. A row with several is asked."""
        weighted = class_shares * self.class_weights
        total = weighted.cumsum(axis=1)[:, -1]  # In order, so that `server.py` rounds alike.
        is_settled = (weighted.max(axis=1) / total >= self.cut) & (self.cut < 1)
        best = weighted.argmax(axis=1)[:, None] == np.arange(len(self.classes))
        return np.where(is_settled[:, None], best, class_shares > 0)

    def probabilities(self, possible: Bools, answers: Ints) -> Floats:
        """The exact chances by row and class. `answers` has the class of each row's true cell."""
        is_true = answers[:, None] == np.arange(len(self.classes))
        weights = np.where(is_true, *self.weights) * possible
        return weights / weights.sum(axis=1, keepdims=True)

    def texts(self, classes: Ints) -> list[str]:
        """Write each row's question, given its class in every cell."""
        possible = self.possible(self.class_shares(classes))
        letters = np.array(list(self.letters))
        whole = np.ascontiguousarray(letters[classes]).view(f"U{len(self.values)}")[:, 0]
        is_asked = possible.sum(axis=1) > 1
        return list(np.where(is_asked, whole, letters[possible.argmax(axis=1)]).tolist())

    def read(self, questions: Any, rows: int) -> list[str]:
        """Check that there is one well-formed question for each of so many rows."""
        questions = questions.to_pylist() if hasattr(questions, "to_pylist") else questions
        is_column = isinstance(questions, Iterable) and getattr(questions, "ndim", 1) == 1
        if not is_column or isinstance(questions, str | bytes | Mapping | set):
            raise InputError("Give `questions` as a list or a column, with one text for each row.")
        if len(texts := list(questions)) != rows:
            raise InputError(f"{len(texts)} question(s) for {rows} row(s). Give one for each row.")
        letters, cells = set(self.letters), len(self.values)
        for row, text in enumerate(texts):
            if not (isinstance(text, str) and len(text) in (1, cells) and letters >= set(text)):
                raise InputError(
                    f"The question at position {row} is not one of this plan's: 1 or {cells:,} "
                    f"letters from {min(letters)!r} to {max(letters)!r}. Give it as `ask` wrote it."
                )
        return texts

    def draw(self, texts: Sequence[str], cells: Ints, rng: np.random.Generator | None) -> Ints:
        """Draw each row's response. With no generator, use the system's secure one."""
        sizes, truth = np.ones(len(texts), dtype=np.intp), np.zeros(len(texts), dtype=np.intp)
        for row, (text, cell) in enumerate(zip(texts, cells, strict=True)):
            if len(answers := sorted(set(text))) > 1:
                sizes[row], truth[row] = len(answers), answers.index(text[cell])
        (true, other), steps = self.weights, np.zeros_like(truth)
        for size in np.unique(sizes).tolist():
            rows = np.flatnonzero(sizes == size)
            tickets = draw_below(true + other * (size - 1), len(rows), rng)
            steps[rows] = np.where(tickets < true, 0, 1 + (tickets - true) // other)
        return (truth + steps) % sizes

    def decide(self, texts: Sequence[str], responses: Ints) -> Ints:
        """Find the position of the class that each row's response stands for."""
        decided = np.empty(len(texts), dtype=np.intp)
        for row, (text, response) in enumerate(zip(texts, responses, strict=True)):
            if response >= len(answers := sorted(set(text))):
                raise InputError(
                    f"The response at position {row} is {response}, but its question has "
                    f"{len(answers)} possible answer(s), numbered from 0. Pair the two by position."
                )
            decided[row] = self.letters.index(answers[response])
        return decided
