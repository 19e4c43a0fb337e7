"""The report's section on how often a prediction survives randomised inputs.

The picture of one region on the decision surface, as shapes for a template to draw.
"""

from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from string import ascii_lowercase

import numpy as np
from scipy import ndimage

from ldpaudit.metrics.catalogue.utility import POPULATION_UTILITY, WORST_CLASS_UTILITY
from ldpaudit.numerics import Ints
from ldpaudit.report.charts import Chart, Pen, chart_of, legend_of
from ldpaudit.report.sections.scope import split_by_gate
from ldpaudit.report.tables import (
    Cell,
    Column,
    Table,
    by_series,
    candidate_cells,
    candidate_columns,
    candidate_title,
    estimate_cell,
    format_lower_bound,
    format_number,
    limit_of,
)
from ldpaudit.schema.candidates import Candidate, InferenceCandidate
from ldpaudit.schema.estimate import Estimate
from ldpaudit.schema.result import Audit, PrivateColumn, RegionSummary, SurfaceAxis

_WIDTH = 240.0
_HEIGHT = 110.0
_STRIP_HEIGHT = 36.0
_MOST_NUMBERED = 40
# Classes differ in lightness, so they survive grey print. Numbers on the patches repeat it.
_LIGHTEST = np.array([243, 247, 251])
_DARKEST = np.array([104, 152, 196])


@dataclass(frozen=True)
class Shade:
    number: int
    name: str
    fill: str
    path: str


@dataclass(frozen=True)
class Axis:
    column: str
    ticks: list[tuple[float, str]]
    """Each place is a fraction of the axis."""
    key: str
    """The categories' names, where the ticks are letters."""
    region: str


@dataclass(frozen=True)
class SurfacePicture:
    width: float
    height: float
    axes: list[Axis]
    shades: list[Shade]
    numbers: list[tuple[float, float, int]]
    box: str
    point: tuple[float, float]
    predicted: str


def surface_picture(audit: Audit) -> SurfacePicture | None:
    if audit.surface is None:
        return None
    axes, classes = audit.surface.axes, np.array(audit.surface.classes)
    height = _HEIGHT if len(axes) > 1 else _STRIP_HEIGHT
    across, up = _WIDTH / classes.shape[0], height / classes.shape[1]
    second, boxed = (axes[1].point, axes[1].box) if len(axes) > 1 else (0, [0])

    def rectangle(xs: tuple[int, int], ys: tuple[int, int]) -> str:
        left, right, low, high = *(x * across for x in xs), *(height - y * up for y in ys)
        return f"M{left:.2f} {low:.2f}H{right:.2f}V{high:.2f}H{left:.2f}Z"

    def centre(x: int, y: int) -> tuple[float, float]:
        return round((x + 0.5) * across, 2), round(height - (y + 0.5) * up, 2)

    names = [*audit.setup.classes, "any other class"]
    present = np.unique(classes).tolist()
    shades = []
    for index, label in enumerate(present):
        colour = _LIGHTEST + (_DARKEST - _LIGHTEST) * index / max(1, len(present) - 1)
        path = "".join(
            rectangle(run, (y, y + 1))
            for y, line in enumerate(classes.T)
            for run in _runs(np.flatnonzero(line == label).tolist())
        )
        fill = "#" + "".join(f"{round(part):02x}" for part in colour)
        shades.append(Shade(index + 1, names[label], fill, path))
    point = axes[0].point, second
    return SurfacePicture(
        width=_WIDTH,
        height=height,
        axes=[_axis(axis, audit.setup.private[axis.column]) for axis in axes],
        shades=shades,
        numbers=[
            (*centre(x, y), present.index(classes[x, y]) + 1)
            for x, y in _patch_middles(classes, point, (across, up))
        ],
        box="".join(rectangle(xs, ys) for xs in _runs(axes[0].box) for ys in _runs(boxed)),
        point=centre(*point),
        predicted=names[classes[point]],
    )


def _runs(cells: list[int]) -> list[tuple[int, int]]:
    """Neighbouring cells as half-open stretches."""
    grouped = groupby(enumerate(sorted(cells)), key=lambda pair: pair[1] - pair[0])
    runs = [[cell for _, cell in run] for _, run in grouped]
    return [(run[0], run[-1] + 1) for run in runs]


def _patch_middles(
    classes: Ints, point: tuple[int, int], cell: tuple[float, float]
) -> list[tuple[int, int]]:
    """The roomiest cell of each patch of one class, away from the point's marker."""
    found = []
    for label in np.unique(classes):
        inside = classes == label
        patches, count = ndimage.label(inside)
        inside[point] = False
        room = ndimage.distance_transform_edt(np.pad(inside, 1), sampling=cell)[1:-1, 1:-1]
        for x, y in ndimage.maximum_position(room, patches, range(1, count + 1)):
            found.append((room[x, y], int(x), int(y)))
    roomiest = sorted(found, reverse=True)[:_MOST_NUMBERED]
    return [(x, y) for room, x, y in roomiest if room >= 4.5]


def _axis(axis: SurfaceAxis, column: PrivateColumn) -> Axis:
    if column.range is not None:
        low, high = column.range

        def at(share: float, digits: int = 4) -> str:
            # A narrow range far from 0 needs more digits for its places to differ.
            digits += max(0, int(np.log10(max(abs(low), abs(high)) / (high - low))))
            return f"{float(f'{low + share * (high - low):.{digits}g}'):.12g}"

        ends = [at(end / axis.cells, 3) for run in _runs(axis.box) for end in run]
        region = f"from about {ends[0]} to {ends[-1]}" if ends else ""
        return Axis(axis.column, [(share, at(share)) for share in (0, 0.5, 1)], "", region)
    names = column.categories or []
    # Long names and other scripts go in the page's text, which lays them out properly.
    fit = len(names) <= 5 and all(name.isascii() and len(name) <= 8 for name in names)
    labels = names if fit else list(ascii_lowercase[: len(names)])
    return Axis(
        axis.column,
        [((index + 0.5) / axis.cells, label) for index, label in enumerate(labels)],
        "" if fit else "; ".join(f"{a} = {name}" for a, name in zip(labels, names, strict=False)),
        " or ".join(f"“{names[cell]}”" for cell in axis.box),
    )


@dataclass(frozen=True)
class UtilitySection:
    charts: list[Chart]
    legend: list[tuple[str, Pen]]
    table: Table
    for_people: Table | None
    method_notes: list[str]
    has_region_mass: bool
    radii: Table | None
    spread: list[tuple[str, float, str]]
    """Each quantile of the radii: its name, its value, and that as text."""
    by_group: Table


def utility_section(audit: Audit) -> UtilitySection | None:
    if not audit.inference:
        return None
    candidates = by_series(list(audit.inference))
    average, worst = limit_of("utility", audit), limit_of("worst_utility", audit)
    charts = [
        chart_of("Average utility", candidates, attrgetter("utility.average"), average, 2.3),
        chart_of("Worst-case utility", candidates, attrgetter("utility.worst"), worst, 2.3),
    ]
    has_mass = any(candidate.region_mass for candidate in audit.inference)
    table = Table(
        [
            *candidate_columns("inference", audit.setup),
            Column("Average utility", 20),
            Column("Worst-case utility", 20),
            Column("Method", 12),
        ]
    )
    if has_mass:
        table.columns.extend(Column("Region mass", 18, part) for part in ("average", "worst row"))
    for candidate in candidates:
        assert isinstance(candidate, InferenceCandidate)
        row = [
            *candidate_cells(candidate),
            estimate_cell(candidate.utility.average, limit=average),
            estimate_cell(candidate.utility.worst, limit=worst),
            Cell(candidate.method),
        ]
        if mass := candidate.region_mass:
            row += [_mass_cell(mass.average), _mass_cell(mass.worst)]
        elif has_mass:
            row += [Cell("not computed")] * 2
        table.rows.append(row)
        table.keys.append(candidate.key)
    spread = _spread(audit.regions)
    return UtilitySection(
        charts=[chart for chart in charts if chart],
        legend=legend_of(candidates),
        table=table,
        for_people=_for_people(candidates, audit),
        method_notes=list(dict.fromkeys(c.method_note for c in audit.inference if c.method_note)),
        has_region_mass=has_mass,
        radii=_radii(spread),
        spread=spread,
        by_group=_by_group(audit),
    )


def _for_people(candidates: list[Candidate], audit: Audit) -> Table | None:
    if not POPULATION_UTILITY.is_stored_in(candidates[0]):
        return None
    limits = {
        POPULATION_UTILITY: limit_of("utility", audit),
        WORST_CLASS_UTILITY: limit_of(WORST_CLASS_UTILITY.name, audit),
    }
    return Table(
        [
            *candidate_columns("inference", audit.setup),
            *(Column(f.heading, 30, "for people") for f in limits),
        ],
        [
            [
                *candidate_cells(c),
                *(estimate_cell(f.read(c), limit=limit) for f, limit in limits.items()),
            ]
            for c in candidates
        ],
        keys=[candidate.key for candidate in candidates],
    )


def _mass_cell(mass: Estimate) -> Cell:
    if mass.basis == "exact":
        return Cell(format_lower_bound(mass.value), "(lower bound)")
    return Cell(format_number(mass.value), "(estimate)")


def _spread(regions: RegionSummary | None) -> list[tuple[str, float, str]]:
    if regions is None or not regions.radius_quantiles:
        return []
    named = {0.0: "Smallest", 0.5: "Median", 1.0: "Largest"}
    quantiles = sorted((float(share), radius) for share, radius in regions.radius_quantiles.items())
    return [
        (named.get(share, f"{100 * share:g}% at or below"), radius, format_number(radius))
        for share, radius in quantiles
    ]


def _radii(spread: list[tuple[str, float, str]]) -> Table | None:
    if not spread:
        return None
    return Table(
        [Column("Over the rows", 1), *(Column(head, 1) for head, _, _ in spread)],
        [[Cell("Radius"), *(Cell(text) for _, _, text in spread)]],
    )


def _by_group(audit: Audit) -> Table:
    """The extremes among full-size groups, under the judged candidate with the least utility."""
    judged = [c for c in split_by_gate(audit)[0] if isinstance(c, InferenceCandidate)]
    candidate = min(judged or audit.inference, key=lambda c: c.utility.average.value)
    table = Table(
        [
            Column("Groups", 20),
            *(Column(f"{end} average utility", 40) for end in ("Lowest", "Highest")),
        ],
        caption=f"Under {candidate_title(candidate)}{'' if judged else ', not judged'}",
    )
    for name, grouping in candidate.groupings.items():
        groups = [g for g in grouping.groups if not g.small and g.utility is not None]
        if len(groups) > 1:
            groups.sort(key=attrgetter("utility"))
            extremes = [
                Cell(
                    f"{group.name}: {format_number(group.utility)}",
                    f"({group.rows:,} rows)",
                )
                for group in (groups[0], groups[-1])
            ]
            table.rows.append([Cell(name), *extremes])
    return table
