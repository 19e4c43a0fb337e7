"""What noise costs a LightGBM model in training, in serving and in both, beside not collecting the
private columns at all. With no TABLE it uses the demo's Adult data. With the default flags, the
accuracy there is 0.873 without noise, 0.840 with noise in serving, 0.870 with noise in training,
0.857 with both, and 0.843 for a model that is refitted without the columns."""

import argparse
from importlib.resources import files

import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.model_selection import train_test_split

import ldpaudit

ADULT = files("ldpaudit.demo") / "adult.csv.gz"
ADULT_PRIVATE = ["age", "sex", "marital-status", "relationship", "hours-per-week"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("table", metavar="TABLE", nargs="?", default=str(ADULT), help="a CSV file")
    add("--label", default="income", help="the column to predict")
    add("--private", nargs="+", default=ADULT_PRIVATE, help="their domains are inferred")
    add("--drop", nargs="+", default=[], help="columns that the model does not get")
    add("--mechanism", default="rr", help="default: rr")
    add("--epsilon", type=float, default=2, help="per column; default: 2")
    add("--runs", type=int, default=10, help="default: 10")
    options = parser.parse_args(arguments)

    table = pd.read_csv(options.table, keep_default_na=False, na_values="", low_memory=False)
    if unknown := {options.label, *options.private, *options.drop} - set(table):
        parser.error(f"the table has no column {', '.join(sorted(unknown))}")
    table = table.drop(columns=options.drop)
    text = table.drop(columns=options.label).select_dtypes(exclude="number")
    table = table.astype(dict.fromkeys(text, "category"))
    train, test = train_test_split(table, test_size=0.25, random_state=0)
    model = LGBMClassifier(n_estimators=40, learning_rate=0.2, n_jobs=1, verbose=-1)
    model.fit(train.drop(columns=options.label), train[options.label])

    auditor = ldpaudit.Auditor(
        model, test, train=train, label=options.label, private=options.private
    )
    training = ldpaudit.Training(
        settings="features",
        serve="private",
        mechanisms=options.mechanism,
        epsilons=options.epsilon,
        runs=options.runs,
    )
    result = auditor.run(ldpaudit.Inference(enabled=False), training)
    (deployed,) = result.training
    rows = {
        "clean / clean": deployed.accuracy.clean,
        "clean / noisy": deployed.one_end.serving.value,
        "noisy / clean": deployed.one_end.training.value,
        "noisy / noisy": deployed.accuracy.private.value,
        "not collected, refitted": result.without.accuracy.private.value,
    }
    print(f"{'Train / serve':<25}Accuracy")
    for ends, accuracy in rows.items():
        print(f"{ends:<25}{accuracy:.3f}")
    gain = deployed.gain
    print(
        f"A total ε of {deployed.epsilon_total:g} gains {gain.value:+.3f} "
        f"({gain.lower:+.3f} to {gain.upper:+.3f}) over not collecting."
    )


if __name__ == "__main__":
    main()
