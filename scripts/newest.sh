#!/bin/sh
# Runs the demo, and the tests that depend most on other libraries, on the newest Python with the
# newest libraries. Usage: newest.sh UV [PYTHON_VERSION]
set -eu
uv=$1
version=${2:-}
env=build/newest
python=$env/bin/python
# Else every test process would compile all the libraries again.
unset PYTHONDONTWRITEBYTECODE

# uv exits with 1 where no version fits, and with 2 on other errors, such as a lost connection.
install() { "$uv" pip install --quiet --python "$python" --upgrade --only-binary :all: "$@"; }
install_if_built() {
    reason=$(install "$@" 2>&1) && return
    [ $? = 1 ] || { echo "$reason" >&2; exit 1; }
    echo "Left out, with no build for this Python: $*"
}

rm -rf "$env"
if command -v micromamba >/dev/null; then
    conda() { micromamba "$@" --quiet --yes --prefix "$PWD/$env" --override-channels -c conda-forge; }
    conda create "python${version:+=}${version:->=3.12}"
    version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    # The torch on PyPI brings several gigabytes of CUDA.
    if conda install --dry-run "python=$version" pytorch-cpu >/dev/null 2>&1; then
        conda install "python=$version" pytorch-cpu
        install safetensors skorch
    else
        echo "Left out, with no CPU build for this Python: torch"
    fi
else
    "$uv" venv --quiet --managed-python --python "${version:->=3.12}" "$env" || {
        echo "uv could not get a newer Python. Install micromamba, and try again." >&2
        exit 1
    }
    echo "Left out, as its CPU build needs micromamba: torch"
fi

"$python" - >"$env/requirements.txt" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    dev = tomllib.load(file)["project"]["optional-dependencies"]["dev"]
models = ("catboost", "onnx", "safetensors", "skl2onnx", "skorch", "torch")
linters = ("import-linter", "mypy", "ruff")
print(*(line for line in dev if not line.startswith(models + linters)), sep="\n")
PYTHON
install_if_built catboost
install_if_built onnx onnxruntime skl2onnx
"$uv" pip install --quiet --python "$python" --upgrade --editable . --requirements "$env/requirements.txt"
sh scripts/system-libraries.sh "$python"
"$python" -c 'import sys, sklearn; print("Python", sys.version.split()[0], "with scikit-learn", sklearn.__version__)'

"$env/bin/ldpaudit" demo --out "$env/demo"
# Tests that start workers take longest, and `make test` runs them.
"$python" -m pytest -n auto --maxprocesses 4 --dist worksteal -k "not workers and not the_seed_alone" \
    tests/models tests/training tests/integrations \
    tests/inference/test_scikit_learn_versions.py
