"""What the manual and the docstrings of release 0.1.0 show still works, with the same numbers.

The files are copies from that release. `UPGRADES` holds the changelog's upgrade steps.
"""

import dataclasses
import doctest
import inspect
import json
import shlex
from operator import attrgetter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import vebpm_py as vb
import vebpm_py.anndata
import vebpm_py.plots
from vebpm_py._cli.app import app

HERE = Path(__file__).parent
UPGRADES = {
    'adata.layers["vebpm_sd"].shape': 'adata.obsm["vebpm_sd"].shape',
    "(2000, 50))\n": "(2000, 2))\n",
    "fit.posterior.prob_above": "fit.plug_in_posterior.prob_above",
    "fit.predictive(1000, covariates=new)": (
        "vb.PoissonLogNormal([fit.prior.mean + fit.coef @ [1, 0, 0, 0, 70]], fit.prior.var, 1000)"
    ),
    "fit.posterior[:3].sf": "fit.plug_in_posterior[:3].sf",
}

pytestmark = pytest.mark.usefixtures("scratch_clone")


def released(name):
    text = (HERE / name).read_text()
    for old, new in UPGRADES.items():
        text = text.replace(old, new)
    return text


def vebpm(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.mark.parametrize("name", ["docstrings.txt", "guide.txt"])
def test_examples(name):
    examples = doctest.DocTestParser().get_doctest(released(name), {}, name, None, 0)
    found = doctest.DocTestRunner().run(examples)
    assert (found.failed, found.attempted > 30) == (0, True)


@pytest.mark.parametrize("command", released("commands.txt").split("$ vebpm ")[1:])
def test_commands(command):
    line, _, shown = command.partition("\n")
    result = vebpm(line)
    assert (result.exit_code, shown in result.stdout) == (0, True)


@pytest.mark.parametrize(("name", "members"), json.loads(released("names.json")).items())
def test_fields_and_keywords(name, members):
    public = attrgetter(name)(vb)
    if inspect.isclass(public):
        fields = dataclasses.fields(public) if dataclasses.is_dataclass(public) else []
        assert set(members.split()) <= {*dir(public), *(field.name for field in fields)}
    else:
        assert set(members.split()) <= set(inspect.signature(public).parameters)


def assert_contains(found, expected):
    if isinstance(expected, dict):
        for key in expected.keys() - {"n_iter", "gap", "verdict"}:
            assert_contains(found[key], expected[key])
        assert expected.keys() <= found.keys()
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_contains(*pair)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-6)
    else:
        assert found == expected


@pytest.mark.parametrize(("line", "expected"), json.loads(released("outputs.json")).items())
def test_json(line, expected):
    assert_contains(json.loads(vebpm(f"{line} --json").stdout), expected)
