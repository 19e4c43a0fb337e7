"""A number with its uncertainty, the base class of `result.json`, and its records of estimates."""

from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

Basis = Literal["exact", "bounded", "sampled", "approximate"]


class Estimate(BaseModel):
    """A measured number, with the interval that holds the true value.

    Parameters
    ----------
    value : float
        The best estimate.
    lower, upper : float or None
        The ends of the interval. They are None where the basis is "approximate".
    basis : {"exact", "bounded", "sampled", "approximate"}
        How sure the interval is. An exact value is right to 1e-6. A bounded one lies in the
        interval for certain, and a sampled one at the audit's confidence. An approximate one has
        no guarantee.

    Examples
    --------
    >>> Estimate(value=0.82, lower=0.80, upper=0.85, basis="sampled").upper
    0.85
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
        """Make an estimate whose interval is the single point `value`.

        Examples
        --------
        >>> Estimate.exact(0.5)
        Estimate(value=0.5, lower=0.5, upper=0.5, basis='exact')
        """
        return cls.between(value, value, value, "exact")

    @classmethod
    def approximate(cls, value: float) -> Self:
        """Make an estimate of `value` that has no interval.

        Examples
        --------
        >>> Estimate.approximate(0.5)
        Estimate(value=0.5, lower=None, upper=None, basis='approximate')
        """
        return cls(value=float(value), lower=None, upper=None, basis="approximate")

    @classmethod
    def between(cls, value: float, lower: float, upper: float, basis: Basis = "sampled") -> Self:
        """Make an estimate from a value and the ends of its interval.

        Parameters
        ----------
        value, lower, upper : float
            The interval is widened to `value` if rounding left the value outside it.
        basis : str, default "sampled"
            How sure the interval is.

        Returns
        -------
        Estimate

        Examples
        --------
        >>> Estimate.between(0.82, 0.80, 0.85)
        Estimate(value=0.82, lower=0.8, upper=0.85, basis='sampled')
        """
        lower, upper = float(min(lower, value)), float(max(upper, value))
        return cls(value=float(value), lower=lower, upper=upper, basis=basis)


class Record(BaseModel):
    """A part of `result.json`. It is strict JSON, so an undefined number is null and never NaN.

    Keys that a subclass does not declare are kept. That is how a metric of the catalogue is stored
    without a change here, and how the keys of a later release survive loading and saving.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="after")
    def _parse_metrics(self) -> Self:
        """Turn each undeclared key that has the form of an estimate into one."""
        extra: dict[str, Any] = self.model_extra or {}
        for key, value in extra.items():
            for kind in (Estimate, CleanAndPrivate):
                if isinstance(value, dict) and value.keys() >= kind.model_fields.keys():
                    with suppress(ValidationError):  # Something else then, which is kept as it is.
                        extra[key] = kind.model_validate(value)
        return self


class CleanAndPrivate(Record):
    """One metric, without noise and under privacy."""

    clean: Estimate | None = None
    private: Estimate | None = None


class AverageAndWorst(Record):
    """A quantity that each row has: its average, and its value for the worst row."""

    average: Estimate
    worst: Estimate


class SmallGroupGap(Record):
    """A metric computed again with small groups and rare classes, where one of them decides it."""

    groups: list[str]
    label: str | None = None
    """Set where the figure is that of one class in one group."""
    estimate: Estimate

    @property
    def where(self) -> str:
        """The groups or the class, as a phrase such as "between A and B"."""
        if self.label is None:
            return f"between {' and '.join(self.groups)}"
        return f"in the class {self.label} of the group {self.groups[0]}"
