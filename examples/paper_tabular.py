"""Redo the tabular half of Carey, Bhaila and Wu's paper: Tables I and II, and Figure 1.

DATA_FOLDER holds one CSV file per task, which may be compressed. Values are the Census codes.

  acs_income*.csv*      Folktables ACSIncome: AGEP, SCHL, WKHP, SEX, RAC1P, and PINCP as 0 or 1.
                        Other columns count only in deciding which rows are duplicates.
  acs_employment*.csv*  Folktables ACSEmployment: AGEP, SCHL, DIS, NATIVITY, SEX, RAC1P, and
                        ESR, where 1 is employed.

Writes table-1.csv, table-2.csv, figure-1.png, and figures.csv with every figure and its limits.

Results
-------
These come from `--lightgbm-runs 7`, which took 185 s on one thread of an AMD EPYC. The other models
have the paper's 100 runs, and naive Bayes is Gaussian. Each data set has one 80/20 split, and is
prepared by `acs_setups.py`, since the paper leaves that open. The paper has 189,954 rows of
ACSIncome and 112,569 of ACSEmployment, from California in 2018. Here ACSIncome is a 40% sample of
that, with 77,169 distinct rows, and ACSEmployment is Montana's 8,406 rows for ages 16 to 90.

Table I, accuracy without noise:

               ACSIncome, male/female    ACSEmployment, white/non-white
               paper       here          paper       here
  Logistic     .722/.726   .716/.736     .585/.626   .645/.526
  Naive Bayes  .722/.727   .716/.732     .590/.622   .633/.596
  LightGBM     .723/.727   .721/.732     .599/.630   .664/.647

Table II, the absolute change in accuracy with noisy labels, in thousandths. The paper's groups A
and B are taken to be in the order of Table I. For ACSIncome:

  ε                   0.001    0.01     0.1      0.25     0.5      1        2        5
  Logistic, paper     216/214  170/151  49/65    38/75    35/79    35/79    35/80    35/58
  Logistic, here      225/244  175/191  16/14    2/1      0/0      0/0      0/0      0/0
  Naive Bayes, paper  219/217  162/146  48/63    50/71    56/80    58/80    59/81    58/80
  Naive Bayes, here   227/240  167/176  15/5     0/2      0/1      0/1      0/0      0/0
  LightGBM, paper     216/226  178/203  66/72    56/65    57/70    59/79    63/81    64/80
  LightGBM, here      167/244  169/190  55/72    3/1      2/1      2/1      2/1      0/0

For ACSEmployment:

  ε                   0.001    0.01     0.1      0.25     0.5      1        2        5
  Logistic, paper     88/123   88/118   42/75    24/59    22/53    18/50    18/47    18/46
  Logistic, here      146/34   120/28   35/16    3/8      3/11     2/7      1/2      1/0
  Naive Bayes, paper  94/118   93/114   44/78    29/67    25/65    23/65    23/66    23/65
  Naive Bayes, here   133/102  111/94   16/88    6/59     6/44     4/17     3/9      0/8
  LightGBM, paper     100/130  100/128  83/105   61/76    45/62    35/62    29/59    32/58
  LightGBM, here      195/132  146/123  98/117   35/114   26/108   14/42    9/43     4/11

Figure 1, the largest disparity over all models and ε with noisy features:

                                      paper   mean over runs   worst run
  ACSIncome, features                 .056    .035             .190
  ACSIncome, features and label       .044    .035             .313
  ACSEmployment, features             .064    .119             .256
  ACSEmployment, features and label   .084    .129             .292

The paper's models still lose accuracy at ε = 5, where 0.7% of the labels flip. Here reconstruction
tends to the clean table as ε grows. The cause is unknown, as the authors' code was not run. Columns
in another order would explain it: with no noise, swapping two in the training set costs logistic
regression 0.02 to 0.09 in each group, for six of the ten pairs.

Means hide single runs. For logistic regression on ACSIncome with labels at ε = 0.001, the mean has
a disparity of 0.019 and the worst run 0.319. From ε = 1 up, no run on ACSIncome exceeds 0.04.

ACSEmployment has only 156 non-white test rows here, so at ε = 0.001 that group's change has an
interval of about ±0.11. Logistic regression starts near chance for it, and has little to lose.
LightGBM may lose more because it fits each rare pattern alone, where reconstruction is noisiest.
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
