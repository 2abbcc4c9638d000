"""The manual's examples run, and imports point one way."""

import ast
import doctest
import re
import shlex

import pytest
from typer.testing import CliRunner

from tests.support import ROOT
from vebpm_py._cli.app import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    {"_common"},
    {"_kernels"},
    {"_data"},
    {"_model"},
    {"_posterior"},
    {"_solve", "_results", "_fit"},
    {"_checking"},
    {"_api", "plots", "anndata"},
    {"_cli", "__init__", "__main__"},
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def scratch_clone(tmp_path, monkeypatch):
    (tmp_path / "validation").symlink_to(ROOT / "validation")
    monkeypatch.chdir(tmp_path)


def vebpm(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_the_readme(capsys):
    (shown,), (example,) = blocks(PAGES[0], "text"), blocks(PAGES[0], "python")
    assert shown in vebpm(blocks(PAGES[0], "sh")[0].split("bin/vebpm ")[1])
    exec(example, {})
    assert "The approximation is" in capsys.readouterr().out


def test_the_guide():
    text = "\n".join(blocks(ROOT / "docs" / "guide.md", "pycon"))
    found = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, {}, "guide", None, 0)
    )
    assert (found.failed, found.attempted > 20) == (0, True)


def test_the_command_line_page():
    commands = "".join(blocks(ROOT / "docs" / "command-line.md", "console")).split("$ vebpm ")[1:]
    assert commands
    for command in commands:
        line, _, shown = command.partition("\n")
        assert shown in vebpm(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_imports_point_down():
    level = {name: k for k, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "vebpm_py").rglob("*.py"):
        own = level[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vebpm_py."):
                assert level[node.module.split(".")[1]] <= own, (path, node.module)
