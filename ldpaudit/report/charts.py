"""Works out where things go in the report's pictures. The templates draw them as inline SVG.

There are line charts of a metric against ε, interval bars inside table cells, and a picture of one
robustness region. Places along an axis are percentages, so the templates decide the size, colours
and markers.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from ldpaudit.numerics import Ints
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import PrivateColumn, Setup, Surface, SurfaceAxis

NARROWEST_SCALE = 0.05
"""A closer view would make trivial differences look large."""
_MOST_X_TICKS, _MOST_Y_TICKS = 7, 5

Tick = tuple[float, str]
"""A place along an axis, in percent, and its label."""


def interval_of(estimate: Estimate) -> tuple[float, float, float]:
    """Give the lower end, the value and the upper end. With no interval, all are the value."""
    value, lower, upper = estimate.value, estimate.lower, estimate.upper
    return value if lower is None else lower, value, value if upper is None else upper


@dataclass(frozen=True)
class Scale:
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


@dataclass(frozen=True)
class Chart:
    """A metric against the logarithm of the total ε, with a line for each series."""

    title: str
    x_label: str
    x_ticks: list[Tick]
    lines: list[tuple[Series, list[float]]]
    """Each series, with the horizontal place of each of its points."""
    scale: Scale
    limit: float | None
    baseline: float | None
    """The metric's value when nothing is collected."""


def line_chart(
    title: str,
    series: Sequence[Series],
    limit: float | None,
    *,
    unit: str | None,
    baseline: float | None = None,
) -> Chart | None:
    """Lay out a chart, or return None if no point has a value.

    `unit` is what one ε is spent on: a column or an element. With None, only totals are labelled.
    """
    points = [point for line in series for point in line.points]
    if not (estimates := [point.estimate for point in points if point.estimate]):
        return None
    places = _log_places(sorted({point.total for point in points}))
    # The ticks also give the ε per column, if that differs from the total and all series agree.
    budgets = {(point.total, point.epsilon) for point in points}
    epsilon_at = dict(budgets)
    shows_both = len(budgets) == len(places) == len(set(epsilon_at.values()))
    shows_both &= bool(unit) and any(0 < total != epsilon for total, epsilon in budgets)
    ticks: list[Tick] = []
    for total, place in places.items():
        if not ticks or place - ticks[-1][0] >= 84 / _MOST_X_TICKS:
            label = f"{epsilon_at[total]:.4g} ({total:.4g})" if shows_both else f"{total:.3g}"
            ticks.append((place, label))
    # The series are shifted slightly apart, or their intervals would hide each other.
    gap = min(1.4, 8.4 / len(series), 42 / len(places) / len(series))
    shifts = gap * (np.arange(len(series)) - (len(series) - 1) / 2)
    lines = [
        (line, [places[point.total] + shift for point in line.points])
        for line, shift in zip(series, shifts.tolist(), strict=True)
    ]
    x_label = f"ε per {unit} (total per person)" if shows_both else "total ε per person"
    scale = Scale.around(estimates, limit, baseline)
    return Chart(title, x_label, ticks, lines, scale, limit, baseline)


def _log_places(totals: list[float]) -> dict[float, float]:
    """Spread rising totals of ε by their logarithm over the middle 84% of the axis."""
    # Collecting nothing spends 0, which has no logarithm. It goes a step left of the others.
    zero = min(filter(None, totals), default=1.0) / 2
    logs = np.log([total or zero for total in totals])
    places = np.interp(logs, logs[[0, -1]], [8, 92]).tolist() if len(totals) > 1 else [50.0]
    return dict(zip(totals, places, strict=True))


_WIDTH, _HEIGHT, _STRIP_HEIGHT = 240.0, 110.0, 36.0
_MOST_NUMBERED = 40
_ROOM_FOR_A_NUMBER = 4.5
# Classes differ in lightness, so they survive grey print. Numbers on the patches repeat it.
_LIGHTEST, _DARKEST = np.array([243, 247, 251]), np.array([104, 152, 196])


class Shade(NamedTuple):
    """The area in which one class is predicted, as an SVG colour and path."""

    name: str
    fill: str
    path: str


class PictureAxis(NamedTuple):
    """One private column along a side of the region's picture."""

    column: str
    ticks: list[Tick]
    key: str
    """The categories' names, if the ticks are only letters."""
    region: str
    """The region's extent along this column, in words."""


@dataclass(frozen=True)
class SurfacePicture:
    """The model's predictions over one or two private columns, with one point and its region."""

    width: float
    height: float
    axes: list[PictureAxis]
    shades: list[Shade]
    numbers: list[tuple[float, float, int]]
    """Where to write the number of a shade on one of its patches."""
    box: str
    """The region's outline, as an SVG path."""
    point: tuple[float, float]
    predicted: str


def surface_picture(surface: Surface, setup: Setup) -> SurfacePicture:
    """Turn the stored grid of predictions into shapes. With one column, the picture is a strip."""
    axes, classes = surface.axes, np.array(surface.classes)
    height = _HEIGHT if len(axes) > 1 else _STRIP_HEIGHT
    across, up = _WIDTH / classes.shape[0], height / classes.shape[1]
    point_y, box_y = (axes[1].point, axes[1].box) if len(axes) > 1 else (0, [0])
    point = axes[0].point, point_y

    def rectangle(xs: tuple[int, int], ys: tuple[int, int]) -> str:
        left, right, low, high = *(x * across for x in xs), *(height - y * up for y in ys)
        return f"M{left:.2f} {low:.2f}H{right:.2f}V{high:.2f}H{left:.2f}Z"

    def centre(x: int, y: int) -> tuple[float, float]:
        return round((x + 0.5) * across, 2), round(height - (y + 0.5) * up, 2)

    names, present, shades = [*setup.classes, "any other class"], np.unique(classes).tolist(), []
    for label, colour in zip(present, np.linspace(_LIGHTEST, _DARKEST, len(present)), strict=True):
        path = "".join(
            rectangle(run, (y, y + 1))
            for y, line in enumerate(classes.T)
            for run in _runs(np.flatnonzero(line == label).tolist())
        )
        shades.append(Shade(names[label], "#" + bytes(map(round, colour)).hex(), path))
    middles = _patch_middles(classes, point, (across, up))
    return SurfacePicture(
        width=_WIDTH,
        height=height,
        axes=[_axis(axis, setup.private[axis.column]) for axis in axes],
        shades=shades,
        numbers=[(*centre(x, y), present.index(classes[x, y]) + 1) for x, y in middles],
        box="".join(rectangle(xs, ys) for xs in _runs(axes[0].box) for ys in _runs(box_y)),
        point=centre(*point),
        predicted=names[classes[point]],
    )


def _runs(cells: list[int]) -> list[tuple[int, int]]:
    """Merge neighbouring cells into half-open ranges."""
    grouped = groupby(enumerate(sorted(cells)), key=lambda pair: pair[1] - pair[0])
    runs = [[cell for _, cell in run] for _, run in grouped]
    return [(run[0], run[-1] + 1) for run in runs]


def _patch_middles(
    classes: Ints, point: tuple[int, int], cell_size: tuple[float, float]
) -> list[tuple[int, int]]:
    """In each patch of one class, find the cell furthest from its edges and from the point."""
    middles = []
    for label in np.unique(classes):
        inside = classes == label
        patches, count = ndimage.label(inside)
        inside[point] = False
        room = ndimage.distance_transform_edt(np.pad(inside, 1), sampling=cell_size)[1:-1, 1:-1]
        for x, y in ndimage.maximum_position(room, patches, range(1, count + 1)):
            middles.append((room[x, y], int(x), int(y)))
    roomiest = sorted(middles, reverse=True)[:_MOST_NUMBERED]
    return [(x, y) for room, x, y in roomiest if room >= _ROOM_FOR_A_NUMBER]


def _axis(axis: SurfaceAxis, column: PrivateColumn) -> PictureAxis:
    if column.range is not None:
        low, high = column.range

        def value_at(share: float, digits: int = 4) -> str:
            # A narrow range far from 0 needs more digits for its places to differ.
            digits += max(0, int(np.log10(max(abs(low), abs(high)) / (high - low))))
            return f"{float(f'{low + share * (high - low):.{digits}g}'):.12g}"

        ends = [value_at(end / axis.cells, 3) for run in _runs(axis.box) for end in run]
        region = f"from about {ends[0]} to {ends[-1]}" if ends else ""
        return PictureAxis(axis.column, [(100 * s, value_at(s)) for s in (0, 0.5, 1)], "", region)
    names = column.categories or []
    # Long names and other scripts go in the page's text, which lays them out properly.
    fit = len(names) <= 5 and all(name.isascii() and len(name) <= 8 for name in names)
    labels = names if fit else list(ascii_lowercase[: len(names)])
    return PictureAxis(
        axis.column,
        [(100 * (index + 0.5) / axis.cells, label) for index, label in enumerate(labels)],
        "" if fit else "; ".join(f"{a} = {name}" for a, name in zip(labels, names, strict=False)),
        " or ".join(f"“{names[cell]}”" for cell in axis.box),
    )
