"""`algosel explain --measure` on a real GPU."""

import json

from algosel import cli


def test_each_step_is_measured_and_checked(capsys):
    arguments = "--input 2x32x16x16 --weight 32x32x3x3 --precision fp16 --layout nhwc --vary n=2,4"
    pinned = "--algorithm direct --algorithm winograd"
    assert cli.run(["explain", *arguments.split(), *pinned.split(), "--measure", "--json"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert len(records) == 2
    for measured in (each["measurement"] for each in records):
        assert {each["status"] for each in measured["candidates"]} <= {"ok", "cut"}
        assert 0 < measured["fastest_us"] <= measured["chosen_us"]
