"""Works out where things go in the report's pictures. The templates draw them as inline SVG.

There are line charts of a metric against ε, interval bars inside table cells, and shaded grids,
which show a robustness region or a plan's responses. Places along an axis are percentages, so the
templates decide the size of a chart, its colours and its markers.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from ldpaudit.numerics import Ints
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Setup, Surface, SurfaceAxis

NARROWEST_SCALE = 0.05
"""A closer view would make trivial differences look large."""
_MOST_X_TICKS, _MOST_Y_TICKS = 7, 5

Tick = tuple[float, str]
"""A place along an axis, in percent, and its label."""


def interval_of(estimate: Estimate) -> tuple[float, float, float]:
    """Give the lower end, the value and the upper end. With no interval, all are the value."""
    value, lower, upper = estimate.value, estimate.lower, estimate.upper
    return value if lower is None else lower, value, value if upper is None else upper


def evenly_spaced(count: int, most: int) -> list[int]:
    """Pick at most `most` of `count` positions, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


class Scale(NamedTuple):
    """A linear axis, which turns values into percentages of its length."""

    low: float
    high: float

    @classmethod
    def around(cls, estimates: Iterable[Estimate], *values: float | None) -> Self:
        """Make the scale that holds all these intervals and values, with a small margin."""
        ends = [end for estimate in estimates for end in interval_of(estimate)]
        ends += [value for value in values if value is not None]
        middle, width = (min(ends) + max(ends)) / 2, max(max(ends) - min(ends), NARROWEST_SCALE)
        return cls(middle - 0.55 * width, middle + 0.55 * width)

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1)

    def places(self, estimate: Estimate) -> list[float]:
        """Place an estimate's lower end, value and upper end."""
        return list(map(self.place, interval_of(estimate)))

    @property
    def ticks(self) -> list[Tick]:
        """Ticks at the multiples of a round step, which is 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / _MOST_Y_TICKS
        power = 10 ** math.floor(math.log10(least))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
        decimals = max(0, -math.floor(math.log10(step)))
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(n * step), f"{n * step:.{decimals}f}") for n in multiples]


class Point(NamedTuple):
    """A metric's estimate at one budget: the ε that was asked for, and the total per person."""

    epsilon: float
    total: float
    estimate: Estimate | None


class Series(NamedTuple):
    """One line of a chart, with its name for the legend."""

    name: str
    points: list[Point]
    prominent: bool = False


class Chart:
    """A metric against the logarithm of the total ε, with a line for each series.

    `unit` is what one ε is spent on: a column or an element. `baseline` is the metric's value when
    nothing is collected. At least one point must have a value.
    """

    def __init__(
        self,
        title: str,
        series: Sequence[Series],
        limit: float | None,
        unit: str,
        baseline: float | None = None,
    ) -> None:
        self.title, self.limit, self.baseline = title, limit, baseline
        points = [point for line in series for point in line.points]
        self.scale = Scale.around((p.estimate for p in points if p.estimate), limit, baseline)
        places = _log_places(sorted({point.total for point in points}))
        # The ticks also give the ε per column, if that differs from the total and all series agree.
        budgets = {(point.total, point.epsilon) for point in points}
        epsilon_at = dict(budgets)
        shows_both = len(budgets) == len(places) == len(set(epsilon_at.values()))
        shows_both &= all(total != epsilon for total, epsilon in budgets if total)
        self.x_label = f"ε per {unit} (total per person)" if shows_both else "total ε per person"
        self.x_ticks: list[Tick] = []
        for total, place in places.items():
            if not self.x_ticks or place - self.x_ticks[-1][0] >= 84 / _MOST_X_TICKS:
                label = f"{epsilon_at[total]:.4g} ({total:.4g})" if shows_both else f"{total:.3g}"
                self.x_ticks.append((place, label))
        # The series are shifted slightly apart, or their intervals would hide each other.
        gap = min(1.4, 8.4 / len(series), 42 / len(places) / len(series))
        shifts = gap * (np.arange(len(series)) - (len(series) - 1) / 2)
        self.lines = [
            (line, [places[point.total] + shift for point in line.points])
            for line, shift in zip(series, shifts.tolist(), strict=True)
        ]
        """Each series, with the horizontal place of each of its points."""


def _log_places(totals: list[float]) -> dict[float, float]:
    """Spread rising totals of ε by their logarithm over the middle 84% of the axis."""
    # Collecting nothing spends 0, which has no logarithm. It goes a step left of the others.
    zero = min(filter(None, totals), default=1.0) / 2
    logs = np.log([total or zero for total in totals])
    places = np.interp(logs, logs[[0, -1]], [8, 92]).tolist() if len(totals) > 1 else [50.0]
    return dict(zip(totals, places, strict=True))


WIDE, SMALL, STRIP = (240, 110), (110, 72), (240, 36)
"""The width and height of a shaded grid: alone, as one of several, and over a single column."""
_MOST_NUMBERED = 40
_ROOM_FOR_A_NUMBER = 4.5
_LIGHTEST, _DARKEST = np.array([243, 247, 251]), np.array([[104, 152, 196], [214, 130, 60]])


def shade(number: int, count: int) -> str:
    """Colour one of `count` values. They differ in lightness, so that they survive grey print.

    Neighbours also differ in hue, and the numbers on the patches repeat what the colour says.
    """
    colour = _LIGHTEST + (_DARKEST[number % 2] - _LIGHTEST) * number / max(1, count - 1)
    return "#" + bytes(map(round, colour)).hex()


class Axis(NamedTuple):
    """One private column along a side of a shaded grid."""

    column: str
    ticks: list[Tick]
    key: str = ""
    """The categories' names, if the ticks are only letters."""
    is_stepped: bool = False
    """Whether it shows numbers in equal steps between uneven cuts, and so not to scale."""

    @classmethod
    def of_categories(cls, column: str, names: Sequence[str], has_room: bool = True) -> Self:
        """Mark each category by its name or a letter. Of over 26, only some are marked."""
        marked = evenly_spaced(len(names), len(ascii_lowercase))
        # Long names and other scripts go in the page's text, which lays them out properly.
        fit = has_room and len(names) <= 5 and all(n.isascii() and len(n) <= 8 for n in names)
        labels = dict(zip(marked, names if fit else ascii_lowercase, strict=False))
        ticks = [(100 * (index + 0.5) / len(names), label) for index, label in labels.items()]
        key = "; ".join(f"{letter} = {names[index]}" for index, letter in labels.items())
        return cls(column, ticks, "" if fit else key)


class ShadedGrid:
    """A grid of numbers below `count`, by horizontal and vertical step, drawn as shaded patches.

    No number is written on the step `kept_clear`.
    """

    def __init__(
        self, grid: Ints, count: int, size: tuple[int, int], kept_clear: tuple[int, ...] = ()
    ) -> None:
        self.width, self.height = size
        self.step = self.width / grid.shape[0], self.height / grid.shape[1]
        self.shades: dict[int, tuple[str, str]] = {}
        """For each number that occurs, its colour and its area as an SVG path."""
        middles = []
        for number in np.unique(grid).tolist():
            inside = grid == number
            rows = (self.outline(np.flatnonzero(row), [y]) for y, row in enumerate(inside.T))
            self.shades[number] = shade(number, count), "".join(rows)
            patches, found = ndimage.label(inside)
            if kept_clear:
                inside[kept_clear] = False
            room = ndimage.distance_transform_edt(np.pad(inside, 1), self.step)[1:-1, 1:-1]
            for x, y in ndimage.maximum_position(room, patches, range(1, found + 1)):
                if room[x, y] >= _ROOM_FOR_A_NUMBER:
                    middles.append((room[x, y], *self.centre(int(x), int(y)), number))
        self.numbers = [middle[1:] for middle in sorted(middles, reverse=True)[:_MOST_NUMBERED]]
        """Where to write each patch's number: on the step that is furthest from its edges."""

    def centre(self, x: int, y: int) -> tuple[float, float]:
        across, up = self.step
        return round((x + 0.5) * across, 2), round(self.height - (y + 0.5) * up, 2)

    def outline(self, xs: Iterable[int], ys: Iterable[int]) -> str:
        """Write the SVG path around the steps that are among both `xs` and `ys`."""
        across, up = self.step
        spans = [(self.height - low * up, self.height - high * up) for low, high in _runs(ys)]
        return "".join(
            f"M{left * across:.2f} {low:.2f}H{right * across:.2f}V{high:.2f}H{left * across:.2f}Z"
            for left, right in _runs(xs)
            for low, high in spans
        )


def _runs(steps: Iterable[int]) -> list[tuple[int, int]]:
    """Merge neighbouring steps into half-open ranges."""
    grouped = groupby(enumerate(sorted(steps)), key=lambda pair: pair[1] - pair[0])
    runs = [[step for _, step in run] for _, run in grouped]
    return [(run[0], run[-1] + 1) for run in runs]


class SurfacePicture(ShadedGrid):
    """The model's predictions over one or two private columns, with one point and its region."""

    def __init__(self, surface: Surface, setup: Setup) -> None:
        across, *up = surface.axes
        x, y = across.point, up[0].point if up else 0
        classes = [*setup.classes, "any other class"]
        present = np.unique(surface.classes)
        grid = np.searchsorted(present, surface.classes)
        self.names = [classes[position] for position in present]
        """The class that each number stands for."""
        super().__init__(grid, len(present), WIDE if up else STRIP, (x, y))
        self.axes, self.extents = zip(*(_axis(axis, setup) for axis in surface.axes), strict=True)
        self.box = self.outline(across.box, up[0].box if up else [0])
        self.point, self.predicted = self.centre(x, y), self.names[grid[x, y]]


def _axis(axis: SurfaceAxis, setup: Setup) -> tuple[Axis, str]:
    """Label one side of the region's picture, and say how far the region extends along it."""
    column = setup.private[axis.column]
    if column.range is None:
        names = column.categories or []
        extent = " or ".join(f"“{names[step]}”" for step in axis.box)
        return Axis.of_categories(axis.column, names), extent
    low, high = column.range

    def value_at(share: float, digits: int = 4) -> str:
        # A narrow range far from 0 needs more digits for its places to differ.
        digits += max(0, int(np.log10(max(abs(low), abs(high)) / (high - low))))
        return f"{float(f'{low + share * (high - low):.{digits}g}'):.12g}"

    ends = [value_at(end / axis.cells, 3) for run in _runs(axis.box) for end in run]
    extent = f"from about {ends[0]} to {ends[-1]}" if ends else ""
    return Axis(axis.column, [(100 * share, value_at(share)) for share in (0, 0.5, 1)]), extent
