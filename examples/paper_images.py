"""Redo the image half of Carey, Bhaila and Wu's paper: its rows of Tables I and II.

Needs torch, and torchvision for all networks but `small`. DATA_FOLDER holds:

  mnist.npz  For ci-mnist: x_train, bytes of shape (n, 28, 28), and y_train, as Keras saves them.
  UTKFace/   For utkface: your own copy, with files named age_gender_race_date.jpg. Files with
             other names are counted and left out.

The default size is the paper's and needs a GPU; --quick suits a CPU. Writes table-1.csv,
table-2.csv, and figures.csv with every figure and its limits.

Results
-------
The paper trains on 50,000 images for 100 epochs, in 5 runs. The figures here are from one thread of
an AMD EPYC. ResNet-18 ran with `--quick`, which has 2,000 images, 2 epochs and 1 run, in 143 s. The
network `small`, of two convolutions, ran in 35 s with these flags:

  --models small --rows 10000 --epochs 3 --runs 3 --batch-size 64 --epsilons 0.01 1 5

Both start from fresh weights, use Adam at a rate of 0.001, and have the 80/20 split of
`image_setups.py`. There are no figures for VGG-16, DenseNet-169 or UTKFace, whose reader is tested
only on made-up files. For the paper's full size, give `--data ci-mnist utkface` alone.

On CI-MNIST without noise, the accuracy for red/blue images is .779/.670 in the paper. Here it is
.938/.855 for ResNet-18, and .901/.911 for `small`. With noisy labels, the absolute change in
accuracy is, in thousandths:

  ε                   0.001    0.01     0.1      0.25     0.5      1        2        5
  ResNet-18, paper    645/540  640/543  627/513  566/489  396/359  92/84    18/12    16/25
  ResNet-18, here     -        295/57   -        -        -        295/57   -        21/31
  small, here         -        247/681  -        -        -        31/33    -        2/2

The figures cannot be compared directly. The paper's fall from 0.779 by 0.645 ends far below a coin
flip. It defines the label as the digit's parity, as here, but may have trained on the ten digits.

At ε = 0.01, `small` has a disparity of 0.43. It scores about as always answering "even", which is
right for two thirds of the red images and a quarter of the blue ones. ResNet-18 has 0.24 at ε =
0.01 and 1, and scores as if it guessed from the colour. Its 50 steps say little of a fully trained
network.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from image_setups import NETWORKS, Arrays, ci_mnist, network, split, utkface
from paper_tables import EPSILONS, group_lines, write_tables

import ldpaudit

DATA = {"ci-mnist": ("CI-MNIST", "colour"), "utkface": ("UTKFace", "race")}
FULL = {"rows": 50_000, "epochs": 100, "runs": 5, "batch_size": 256, "epsilons": EPSILONS}
QUICK = {"rows": 2000, "epochs": 2, "runs": 1, "batch_size": 64, "epsilons": (0.01, 1.0, 5.0)}


def read(name: str, options: argparse.Namespace) -> Arrays:
    if name == "ci-mnist":
        return ci_mnist(options.data_folder, options.rows)
    faces, left_out = utkface(options.data_folder, options.rows, options.side)
    counts = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
    print(f"UTKFace: read {len(faces['y']):,} files; left out {counts}")
    return faces


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data_folder", type=Path, metavar="DATA_FOLDER")
    add("--out", type=Path, default=Path("reports/paper-images"), help="default: %(default)s")
    add("--data", nargs="+", choices=DATA, default=["ci-mnist"], help="default: ci-mnist")
    add("--models", nargs="+", choices=NETWORKS, help="default: the paper's three; quick: resnet18")
    add("--quick", action="store_true", help="small defaults, for a CPU")
    for name in ("rows", "epochs", "runs", "batch_size"):
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=int, help=f"default: {FULL[name]}; quick: {QUICK[name]}")
    add("--epsilons", nargs="+", type=float, help="default: the paper's eight; quick: 0.01 1 5")
    add("--learning-rate", type=float, default=0.001, help="default: %(default)s")
    add("--side", type=int, default=32, help="of the resized faces, in pixels; default: 32")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    quick = parser.parse_args(arguments).quick
    parser.set_defaults(**(QUICK if quick else FULL), models=NETWORKS[: 1 if quick else 3])
    options = parser.parse_args(arguments)
    if options.rows < 10 or options.side < 32:
        parser.error("--rows must be 10 or more, and --side 32 or more")
    try:
        training = ldpaudit.Training(
            settings=["labels"],
            epsilons=options.epsilons,
            runs=options.runs,
            correction="forward",
            epochs=options.epochs,
            batch_size=options.batch_size,
            learning_rate=options.learning_rate,
        )
        # The audit trains every copy from fresh weights, the baseline too, so these stay untrained.
        modules = {name: network(name).eval() for name in options.models}
        splits = {name: split(read(name, options)) for name in options.data}
    except (ImportError, OSError, ValueError) as error:
        parser.error(f"{str(error).rstrip('.')}. See --help.")

    options.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, (train, test) in splits.items():
        title, group = DATA[name]
        for model, module in modules.items():
            start = time.perf_counter()
            auditor = ldpaudit.Auditor(
                module, test, train=train, label="y", features=["x"], groups=[group]
            )
            lines += group_lines(auditor.run(training=training, jobs=1), title, model, {})
            # Kept as they come, because the full size takes hours.
            pd.DataFrame(lines).to_csv(options.out / "figures.csv", index=False)
            seconds = time.perf_counter() - start
            print(f"{title}, {len(train['y']):,} training images, {model}: {seconds:.0f} s")
    write_tables(pd.DataFrame(lines), options.out)


if __name__ == "__main__":
    main()
