"""Redo the tabular half of Carey, Bhaila and Wu's paper: Tables I and II, and Figure 1.

DATA_FOLDER holds one CSV file per task, which may be compressed. Values are the Census codes.

  acs_income*.csv*      Folktables ACSIncome: AGEP, SCHL, WKHP, SEX, RAC1P, and PINCP as 0 or 1.
                        Other columns count only in deciding which rows are duplicates.
  acs_employment*.csv*  Folktables ACSEmployment: AGEP, SCHL, DIS, NATIVITY, SEX, RAC1P, and
                        ESR, where 1 is employed.

Writes table-1.csv, table-2.csv, figure-1.png, and figures.csv with every figure and its limits.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from acs_setups import MODELS, TASKS
from matplotlib.figure import Figure
from paper_tables import EPSILONS, group_lines, write_tables

import ldpaudit

SETTINGS = ("labels", "features", "both")
PANELS = {"features": "features (total 3ε)", "both": "features and label (total 4ε)"}
COLOURS = {"logistic": "#0072b2", "bayes": "#d55e00", "lightgbm": "#009e73"}


def plot(lines: pd.DataFrame) -> Figure:
    """A row of panels for each setting with noisy features, and a column for each data set."""
    titles = list(lines["data"].unique())
    figure = Figure(figsize=(1 + 5 * len(titles), 7), layout="constrained")
    grid = figure.subplots(len(PANELS), len(titles), sharex=True, sharey=True, squeeze=False)
    for (setting, words), row in zip(PANELS.items(), grid, strict=True):
        row[0].set_ylabel("absolute change in accuracy")
        for title, axes in zip(titles, row, strict=True):
            panel = lines[(lines["setting"] == setting) & (lines["data"] == title)]
            styles = dict(zip(panel["group"].unique(), ("o-", "s--"), strict=False))
            for (model, group), curve in panel.groupby(["model", "group"], sort=False):
                x, y, label = curve["epsilon"], curve["change"].abs(), f"{model}, {group}"
                axes.plot(x, y, styles[group], color=COLOURS[model], ms=4, label=label)
            axes.set(title=f"{title}: {words}", xscale="log")
            axes.set_xticks(EPSILONS, [f"{epsilon:g}" for epsilon in EPSILONS])
            axes.minorticks_off()
            axes.grid(alpha=0.25)
    for bottom in grid[-1]:
        bottom.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, fontsize=8)
        bottom.set_xlabel("ε per column")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data_folder", type=Path, metavar="DATA_FOLDER")
    add("--out", type=Path, default=Path("reports/paper-tabular"), help="default: %(default)s")
    add("--data", nargs="+", choices=TASKS, default=list(TASKS), help="default: both")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--runs", type=int, default=100, help="per setting and ε; default: 100")
    add("--lightgbm-runs", type=int, help="for LightGBM, the slowest; default: as --runs")
    add("--jobs", type=int, default=1, help="worker processes; default: 1")
    options = parser.parse_args(arguments)
    runs = dict.fromkeys(options.models, options.runs)
    if "lightgbm" in runs and options.lightgbm_runs is not None:
        runs["lightgbm"] = options.lightgbm_runs
    if min(*runs.values(), options.jobs) < 1:
        parser.error("--runs, --lightgbm-runs and --jobs must be 1 or more")
    try:
        tables = {name: TASKS[name].read(options.data_folder) for name in options.data}
    except ValueError as error:
        parser.error(f"{error}. --help describes the files.")

    options.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, table in tables.items():
        task = TASKS[name]
        for model, count in runs.items():
            start = time.perf_counter()
            training = ldpaudit.Training(
                settings=SETTINGS,
                epsilons=EPSILONS,
                runs=count,
                correction="reconstruct",
                serve="clean",
            )
            result = task.auditor(table, model).run(training=training, jobs=options.jobs)
            lines += group_lines(result, task.title, model, task.group_names)
            seconds = time.perf_counter() - start
            print(f"{task.title}, {len(table):,} rows, {model}, {count} runs: {seconds:.0f} s")
    write_tables(pd.DataFrame(lines), options.out)
    plot(pd.DataFrame(lines)).savefig(picture := options.out / "figure-1.png", dpi=120)
    print(f"\nFigure 1: {picture}")


if __name__ == "__main__":
    main()
