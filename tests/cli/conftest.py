import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from vebpm_py._cli.app import app


class Vebpm:
    inputs = Path(__file__).parent / "inputs"

    def __init__(self, folder):
        self.folder = folder

    def file(self, content, name="table.csv"):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *arguments, **options):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)

    def json(self, *arguments, **options):
        result = self.run(*arguments, "--json", **options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail)

    def error(self, *arguments):
        result = self.run(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        return result.stderr.splitlines()[-1]

    def follow(self, advice, *arguments):
        """Run again with the flags that the refusal advises, which the pattern picks out."""
        message = self.error(*arguments)
        flags = re.search(advice, message)
        assert flags, message
        return self.json(*arguments, *shlex.split(flags[0]))


@pytest.fixture
def vebpm(tmp_path):
    return Vebpm(tmp_path)
