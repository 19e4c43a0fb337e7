"""A number that says how sure it is.

The base of everything that is stored.
"""

from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

Basis = Literal["exact", "bounded", "sampled", "approximate"]


class Estimate(BaseModel):
    """A figure with its limits.

    `exact` is right to 1e-6. `bounded` lies between the limits for certain, and `sampled` at the
    audit's confidence. `approximate` carries no guarantee and no limits.

    >>> Estimate.between(0.82, 0.80, 0.85)
    Estimate(value=0.82, lower=0.8, upper=0.85, basis='sampled')
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    value: float
    lower: float | None
    upper: float | None
    basis: Basis

    @model_validator(mode="after")
    def _limits_hold_the_value(self) -> Self:
        if self.basis != "approximate" and (
            self.lower is None or self.upper is None or not self.lower <= self.value <= self.upper
        ):
            raise ValueError("an estimate's value must lie between its limits")
        return self

    @classmethod
    def exact(cls, value: float) -> Self:
        return cls.between(value, value, value, "exact")

    @classmethod
    def approximate(cls, value: float) -> Self:
        return cls(value=float(value), lower=None, upper=None, basis="approximate")

    @classmethod
    def between(cls, value: float, lower: float, upper: float, basis: Basis = "sampled") -> Self:
        """The limits are widened to the value where rounding left it outside."""
        return cls(
            value=float(value),
            lower=float(min(lower, value)),
            upper=float(max(upper, value)),
            basis=basis,
        )


class Record(BaseModel):
    """Strict JSON: an undefined figure is null, never NaN.

    Keys that are not declared are kept. They are figures, which `ldpaudit.metrics` declares, or
    come from a later release.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="after")
    def _read_figures(self) -> Self:
        extra: dict[str, Any] = self.model_extra or {}
        for key, value in extra.items():
            for kind in (Estimate, CleanAndPrivate):
                if isinstance(value, dict) and value.keys() >= kind.model_fields.keys():
                    with suppress(ValidationError):  # Then it is no figure of this release.
                        extra[key] = kind.model_validate(value)
        return self


class CleanAndPrivate(Record):
    clean: Estimate | None = None
    private: Estimate | None = None
