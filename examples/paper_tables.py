"""Carey, Bhaila and Wu's tables, from audit results. Shared by the two `paper_*` scripts."""

from pathlib import Path

import pandas as pd

import ldpaudit

EPSILONS = (0.001, 0.01, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0)


def group_lines(result: ldpaudit.Result, data: str, model: str, names: dict) -> list[dict]:
    """A line for each setting, ε and group. `names` maps the group column's values to words."""
    lines = []
    for candidate in result.training:
        (grouping,) = candidate.groupings.values()
        for group in grouping.groups:
            if (change := group.accuracy_change) is None:
                print(f"{data}: the group {group.name} has too few test rows ({group.rows}).")
                continue
            lines.append(
                {
                    "data": data,
                    "model": model,
                    "setting": candidate.setting,
                    "epsilon": candidate.epsilon,
                    "runs": candidate.runs,
                    "group": names.get(value := str(group.values[0]), value),
                    "rows": group.rows,
                    "accuracy": group.accuracy_clean,
                    "change": change.value,
                    "change_lower": change.lower,
                    "change_upper": change.upper,
                    "disparity": grouping.disparity.value if grouping.disparity else None,
                    "worst_run_disparity": max(grouping.run_disparities or [], default=None),
                }
            )
    return lines


def table_one(lines: pd.DataFrame) -> pd.DataFrame:
    """Each group's accuracy after training on the clean set."""
    return lines.groupby(["data", "model", "group"], sort=False)[["rows", "accuracy"]].first()


def table_two(lines: pd.DataFrame) -> pd.DataFrame:
    """The size of each group's mean change in accuracy, by ε, when the labels are randomised."""
    labels = lines[lines["setting"] == "labels"]
    return labels.pivot_table("change", ["data", "model", "group"], "epsilon", sort=False).abs()


def write_tables(lines: pd.DataFrame, out: Path) -> None:
    if lines.empty:
        raise SystemExit("No group has enough test rows for a table. Use more data.")
    lines.to_csv(out / "figures.csv", index=False)
    for title, name, table in (
        ("Table I: accuracy without noise", "table-1.csv", table_one(lines)),
        ("Table II: absolute change in accuracy, by ε", "table-2.csv", table_two(lines)),
    ):
        table.to_csv(out / name)
        print(f"\n{title} ({out / name})\n{table.to_string(float_format='{:.3f}'.format)}")
