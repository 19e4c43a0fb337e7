"""Names and categories stay text in the TOML that is written."""

import tomllib
from dataclasses import replace

import pytest

from ldpaudit import Categorical, Gate, Numeric
from ldpaudit.cli.init import _config_text
from ldpaudit.cli.proposal import Proposal
from ldpaudit.mechanisms import MECHANISMS
from ldpaudit.mechanisms.rule_set import make_rule_set
from ldpaudit.search.recommend import adoption_lines

ODD = ["", "1", "true", "a.b", "âge", 'x"]\n[gate]', "\\ # '''", "\x00\x1b\x7f\u2028"]


@pytest.mark.parametrize("name", ODD, ids=ascii)
def test_in_a_recommendation(name):
    domains = {name: Categorical(ODD, collect=False, fill=name), "age": Numeric(17, 90)}
    rules = make_rule_set(MECHANISMS["gaussian"], 0.1 + 0.2, domains, "total")
    assert tomllib.loads(adoption_lines(replace(rules, mechanism=name), domains, Gate())) == {
        "inference": {
            "mechanisms": [name],
            "epsilons": [0.1 + 0.2],
            "budget": "total",
            "shares": {name: 0, "age": 1},
            "fill": {name: name},
            "delta": 1e-5,
        },
        "gate": {"mechanism": name, "epsilon": {"inference": 0.1 + 0.2}},
    }


@pytest.mark.parametrize("name", ODD, ids=ascii)
def test_in_a_first_config(name):
    keys = {"features": ODD, "groups": ODD, "positive": name, "bands": {name: [1.5]}}
    proposal = Proposal(
        private={name: Categorical(ODD)}, label_map={name: 0, 2.0: 1, False: 2}, **keys
    )
    paths = {"model": name, "test": name}
    written = tomllib.loads(_config_text(proposal, paths, {"label": name}, {}, False))
    labels = {"label": name, "label_map": {name: 0, "2": 1, "false": 2}}
    assert written["data"] == keys | labels | {"test": name}
    assert written["private"] == {name: {"categories": ODD}}
