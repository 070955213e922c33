import json
import runpy
import sys

import pytest


@pytest.fixture
def shell(monkeypatch, capsys, tmp_path):
    """Runs `python -m algosel` in the test's folder. Returns its output, parsed if it is JSON."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        arguments = [*line.split(), *map(str, more)]
        monkeypatch.setattr(sys, "argv", ["algosel", *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("algosel", run_name="__main__")
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        assert status or "warning" not in err, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run
