"""Each public class, function and method explains its parameters and has an example that holds."""

import doctest
import inspect
import re
from functools import cache

import pytest

import ldpaudit

pytestmark = pytest.mark.quick

PUBLIC = [name for name in ldpaudit.__all__ if not name.endswith(("Error", "_"))]
METHODS = [
    f"{name}.{method}"
    for name in PUBLIC
    if inspect.isclass(kind := getattr(ldpaudit, name))
    for method, function in vars(kind).items()
    if inspect.isfunction(function) and not method.startswith(("_", "model_"))
]


def find(name):
    public = ldpaudit
    for step in name.split("."):
        public = getattr(public, step)
    return public


def run_examples(name, variables):
    """Returns the variables that the examples leave."""
    variables = vars(inspect.getmodule(find(name))) | variables
    test = doctest.DocTestParser().get_doctest(find(name).__doc__ or "", variables, name, None, 0)
    assert not doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed
    return test.globs


@cache
def variables_of(name):
    """Any example may use the first audit's `auditor` and `result`."""
    if name == "Auditor":
        return run_examples("Auditor.run", run_examples("Auditor", {}))
    return run_examples(name, {key: variables_of("Auditor")[key] for key in ("auditor", "result")})


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ">>> " in find(name).__doc__
    assert variables_of(name)


@pytest.mark.parametrize("name", METHODS)
def test_a_methods_example_continues_that_of_its_class(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find(name).__doc__
    run_examples(name, variables_of(name.partition(".")[0]))


@pytest.mark.parametrize("name", sorted(set(PUBLIC) - {"Result", "Comparison", "Plan"}))
def test_help_explains_every_parameter(name):
    """The three that are left out come from functions, and users never call them."""
    public = find(name)
    parameters = getattr(public, "model_fields", None) or inspect.signature(public).parameters
    headings = re.findall(r"^\s*\**(\w+(?:, \w+)*) ?(?::|$)", public.__doc__, re.MULTILINE)
    assert set(parameters) <= {key for heading in headings for key in heading.split(", ")}
