"""Fixtures for the tests of commands and workloads."""

import json

import pytest

from algosel import cli, workloads


@pytest.fixture
def shell(capsys):
    def printed(line):
        status, output = cli.run(line.split()), capsys.readouterr()
        assert status == 0 and "warning" not in output.err, output.err
        return json.loads(output.out) if "--json" in line else output.out

    return printed


@pytest.fixture(params=["table", "json"])
def load(request, tmp_path):
    def loaded(row):
        table = f"{','.join(row)}\n{','.join(map(str, row.values()))}\n"
        (tmp_path / "layers").write_text(table if request.param == "table" else json.dumps(row))
        (layer,) = workloads.load(tmp_path / "layers")
        return layer

    return loaded
