"""Small plans, and what the clients' tests need to run JavaScript."""

import json
import os
import re
import shutil
import subprocess

import pytest

from ldpaudit import Numeric, Plan
from tests.plans.asking_plans import asking_plan
from tests.plans.random_plans import plan_with


def program(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return found


def in_chromium(address, folder):
    """The text that the page's script has put into its `<pre id="result">`."""
    command = [
        program("chromium", "chromium-browser"),
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        *(["--no-sandbox"] if os.name == "posix" and os.geteuid() == 0 else []),
        f"--user-data-dir={folder / 'profile'}",
        "--virtual-time-budget=5000",
        "--dump-dom",
        address,
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    shown = re.search(r'<pre id="result">(.+?)</pre>', done.stdout)
    assert shown, done.stderr
    return shown[1]


def in_node(script, given=None):
    """What the script returns. It has `given`, and `attempt(f)`, which gives an error's message."""
    code = f"""
    import {{ readFileSync }} from "node:fs";
    const revive = (_, v) => (v?.bigint ? BigInt(v.bigint) : v?.float ? Number(v.float) : v);
    const given = JSON.parse(readFileSync(0, "utf8"), revive);
    const attempt = (f) => {{ try {{ return f(); }} catch (error) {{ return error.message; }} }};
    console.log(JSON.stringify(await (async () => {{ {script} }})()));
    """
    command = [program("node"), "--input-type=module", "-e", code]
    return json.loads(subprocess.check_output(command, input=json.dumps(given).encode()))


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        assert error.__cause__ is None  # noqa: PT017
        assert error.__context__ is None  # noqa: PT017
        return str(error)


STATUSES = ["Marié", "Straße", "οδός", "İzmir", "kır", "ab", "AB"]


def survey(collections=1, responses=1000):
    """A cell for each status and for no status, and for a low, a high and a missing income.

    By default its responses are so many that two draws are all but never the same.
    """
    status = {"cell": len(STATUSES)}
    for cell, name in enumerate(STATUSES):
        question = {"column": "status", "among": [name], "missing": "no"}
        status = question | {"yes": {"cell": cell}, "no": status}
    cut = {"at_most": 50_000, "yes": {"cell": 0}, "no": {"cell": 1}}
    income = {"column": "income", "missing": "no"}
    income |= {"yes": income | cut, "no": {"cell": 2}}
    columns = {"status": {"categories": STATUSES}, "income": {"range": [0, 100_000]}}
    weights = [[1] * responses]
    parts = (["status"], status, weights * 8), (["income"], income, weights * 3)
    return Plan.model_validate(plan_with(columns, *parts) | {"collections": collections})


def asking(cells=4, classes=2, name="x", **keys):
    """A plan that asks, in which the number i is in cell i. Its classes are numbered too."""
    return asking_plan({name: Numeric(0, cells)}, {name: range(cells)}, range(classes), **keys)
