"""Redo the case studies of Zheng and Hu, "Quantifying Classifier Utility under Local Differential
Privacy": utility, region mass and plainly sampled utility against ε = 1, ..., 8 per column.

    python examples/utility_studies.py DATA_FOLDER [--studies stroke-forest mnist] [--rows 50]

Each study gives a picture, and a CSV file of its figures. The data is not shipped: DATA_FOLDER
must hold the files of the studies chosen.

stroke_prepared.csv.gz
    Kaggle's Stroke Prediction data. The label is `stroke`. Private: `age` and `bmi`. The other
    inputs are `hypertension`, `heart_disease`, `ever_married` and `avg_glucose_level`.
bank_prepared.csv.gz
    Kaggle's Bank Customer Attrition data. The label is `Exited`. Private: `Age` and
    `EstimatedSalary`. The other inputs are `CreditScore`, `Tenure`, `Balance`, `NumOfProducts`,
    `IsActiveMember`, `Satisfaction Score` and `Point Earned`.
mnist.npz
    `x_train` and `x_test` as bytes of shape (n, 28, 28), and the digits `y_train` and `y_test`.
    The images are pooled to 7×7, and all 49 pixels are private. Needs the extra `torch`.

In the two tables every numeric column but the label is an input, scaled to [0, 1] and with no
missing values; text columns are left out. A fifth of the rows form the test set.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from plain_sampling import RANDOMISERS, sampled_utility
from study_setups import STUDIES, Study, data_file, load_study

EPSILONS = range(1, 9)
CASES = {"first record": lambda values: values[0], "average": np.mean, "worst case": np.min}


def measure(study: Study, mechanisms: list[str], draws: int) -> pd.DataFrame:
    """A line for each mechanism, ε and case. All figures describe the same test rows."""
    auditor, rng, lines = study.auditor(), np.random.default_rng(0), []
    for mechanism in mechanisms:
        for epsilon in EPSILONS:
            # These limits hold for all rows at once, so also for their average and their least.
            utility = auditor.utility(mechanism, epsilon, precision=0.02)
            mass = auditor.region_mass(mechanism, epsilon, sampled_rows=len(study.labels))
            by_row = {
                "utility": utility["value"].to_numpy(),
                "lower": utility["lower"].to_numpy(),
                "upper": utility["upper"].to_numpy(),
                "region_mass": mass["value"].to_numpy(),
                "sampled": sampled_utility(
                    study.model, study.inputs, study.private, mechanism, epsilon, draws, rng
                ),
            }
            bases = {"basis": utility["basis"].iloc[0], "region_basis": mass["basis"].iloc[0]}
            for case, summarise in CASES.items():
                figures = {name: summarise(values) for name, values in by_row.items()}
                lines.append(
                    {"mechanism": mechanism, "epsilon": epsilon, "case": case} | figures | bases
                )
    return pd.DataFrame(lines)


def _draw(axes: Axes, lines: pd.DataFrame, draws: int) -> None:
    epsilon, basis = lines["epsilon"], " or ".join(lines["basis"].unique())
    proved = (lines["region_basis"] == "exact").all()
    mass = f"region mass ({'a proved lower bound' if proved else 'an estimate, not a bound'})"
    axes.fill_between(epsilon, lines["lower"], lines["upper"], color="#0072b2", alpha=0.2, lw=0)
    axes.plot(epsilon, lines["utility"], color="#0072b2", label=f"utility ({basis})")
    axes.plot(epsilon, lines["region_mass"], "--", color="#d55e00", label=mass)
    axes.plot(epsilon, lines["sampled"], "kx", label=f"plain sampling ({draws:,} draws per row)")
    axes.set(ylim=(-0.03, 1.03), xticks=list(EPSILONS))
    axes.grid(alpha=0.25)


def plot(study: Study, figures: pd.DataFrame, draws: int) -> Figure:
    """A row of panels for each mechanism, and a column for each case."""
    mechanisms = list(figures["mechanism"].unique())
    figure = Figure(figsize=(11, 1.2 + 2.6 * len(mechanisms)), layout="constrained")
    grid = figure.subplots(len(mechanisms), len(CASES), sharex=True, sharey=True, squeeze=False)
    tabular = isinstance(study.inputs, pd.DataFrame)
    unit, count = ("column", len(study.private)) if tabular else ("pixel", study.inputs[0].size)
    for mechanism, row in zip(mechanisms, grid, strict=True):
        row[0].set_ylabel(f"{mechanism}\nprobability")
        for case, axes in zip(CASES, row, strict=True):
            chosen = (figures["mechanism"] == mechanism) & (figures["case"] == case)
            _draw(axes, figures[chosen], draws)
    for case, top, bottom in zip(CASES, grid[0], grid[-1], strict=True):
        top.set_title(case)
        bottom.set_xlabel(f"ε per {unit} (total {count} ε)")
    figure.suptitle(f"{study.title}: {len(study.labels):,} test rows")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data_folder", type=Path, metavar="DATA_FOLDER")
    add("--out", type=Path, default=Path("reports/utility-studies"), help="default: %(default)s")
    add("--studies", nargs="+", choices=STUDIES, default=STUDIES, help="default: all")
    add("--mechanisms", nargs="+", choices=RANDOMISERS, default=["piecewise", "laplace"])
    add("--rows", type=int, default=100, help="the most test rows per study; default: 100")
    add("--draws", type=int, default=2000, help="per row in plain sampling; default: 2000")
    options = parser.parse_args(arguments)
    if min(options.rows, options.draws) < 1:
        parser.error("--rows and --draws must be 1 or more")
    files = dict.fromkeys(data_file(name, options.data_folder) for name in options.studies)
    if missing := [str(file) for file in files if not file.is_file()]:
        parser.error(f"not found: {', '.join(missing)}. --help describes the files.")

    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.studies:
        study = load_study(name, options.data_folder, options.rows)
        figures = measure(study, list(dict.fromkeys(options.mechanisms)), options.draws)
        figures.to_csv(options.out / f"{name}.csv", index=False)
        plot(study, figures, options.draws).savefig(picture := options.out / f"{name}.png", dpi=120)
        gap = (figures["utility"] - figures["sampled"]).abs().max()
        print(f"{study.title}: utility and plain sampling differ by at most {gap:.3f}; {picture}")


if __name__ == "__main__":
    main()
