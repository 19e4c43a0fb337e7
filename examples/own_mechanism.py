"""Compare a mechanism of your own with a built-in one, for a model that is a plain function."""

import math

import numpy as np
import pandas as pd

import ldpaudit


class OneBit(ldpaudit.Mechanism):
    """Reports 0 or 1, with the chance of 1 rising evenly from t = 0 to t = 1."""

    name = "one_bit"

    @property
    def support(self) -> np.ndarray:
        return np.array([0.0, 1.0])

    def chance_of_one(self, t: np.ndarray) -> np.ndarray:
        return 0.5 + (t - 0.5) * math.tanh(self.epsilon / 2)

    def sample(self, t: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (rng.random(t.shape) < self.chance_of_one(t)).astype(float)

    def cdf(self, t: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, 0.0, np.where(x < 1, 1 - self.chance_of_one(t), 1.0))


def is_senior(people: pd.DataFrame) -> pd.Series:
    return people["age"] >= 65


people = pd.DataFrame({"age": np.arange(18, 91)})
people["senior"] = is_senior(people)
auditor = ldpaudit.Auditor(
    is_senior, people, label="senior", private={"age": ldpaudit.Numeric(18, 90)}
)
result = auditor.run(ldpaudit.Inference(mechanisms=[OneBit, "piecewise"], epsilons=[1, 4]))
print(result.to_frame()[["mechanism", "epsilon", "utility", "worst_utility"]])
