"""`ldpaudit run` against the last release, in processor time, with the design and the PDF.

Both audit the `standard.toml` that the demo of that release writes. The release is taken from this
repository's history, and needs matplotlib, which the extra `dev` has.
"""

import io
import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figure import Figure

RELEASE = "5ad2230"
ROOT = Path(__file__).resolve().parents[1]
WRITE_DEMO = "import pathlib, ldpaudit.demo; ldpaudit.demo.write_demo(pathlib.Path())"
RUN = ["-m", "ldpaudit", "run", "standard.toml", "--trust-model", "--out"]


def extract_release(folder: Path) -> bool:
    """Write the release's files into `folder`, and return whether git has them."""
    command = ["git", "archive", "--format=zip", RELEASE, "ldpaudit", "templates"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return False
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return True


def processor_seconds(source: Path, folder: Path, arguments: list[str], output: str) -> float:
    """Time Python in `folder`, with the ldpaudit of `source`. It must write the file `output`.

    The exit code proves nothing, as a crash and the demo's failing verdict both give 1.
    """
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    before = os.times()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    after = os.times()
    if not (folder / output).exists():
        raise RuntimeError(f"The ldpaudit in {source} wrote no {output}:\n{done.stderr}")
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


def measure(data: Path, quick: bool) -> Iterator[Figure]:
    with TemporaryDirectory() as name:
        release, demo = Path(name, "release"), Path(name, "demo")
        if sys.platform == "win32" or not extract_release(release):
            print(f"whole_command is skipped: it needs Unix, and {RELEASE} in git's history.")
            return
        demo.mkdir()
        processor_seconds(release, demo, ["-c", WRITE_DEMO], "standard.toml")
        seconds: dict[Path, list[float]] = {release: [], ROOT: []}
        for turn in range(2 if quick else 4):
            for place, (source, times) in enumerate(seconds.items()):
                out = f"out-{turn}-{place}"
                times.append(processor_seconds(source, demo, [*RUN, out], f"{out}/report.pdf"))
    # The first turn compiles the kernels. Of the others, the least was disturbed least.
    before, now = (min(times[1:]) for times in seconds.values())
    detail = f"{now:.1f} s against {before:.1f} s"
    yield Figure("Whole command: against the last release", now / before, 0.65, detail, True)
