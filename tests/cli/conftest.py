import json

import pytest
from typer.testing import CliRunner

from samebits.cli import app


class Cli:
    """Runs the command in a scratch folder."""

    def invoke(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def __call__(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    def error(self, *arguments):
        result = self.invoke(*arguments)
        assert (result.exit_code, result.stderr.count("\n"), result.stdout) == (1, 1, ""), (
            result.output
        )
        return result.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli()
