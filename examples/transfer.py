"""Tunes as on a GPU that algosel has never met: from the bare estimates, without the test's layers.

    python examples/transfer.py out --exclude scoreboard
    algosel sweep --workload scoreboard --out timings
    algosel evaluate timings --model out/algosel/models/<device>

`out` stands in for the user's data folder, which is left alone, and holds a kernel cache of its own: where
`out` is new, every kernel is compiled within the budget.
"""

import argparse
import os
import sys
import time
from pathlib import Path


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--exclude", action="append", default=[], metavar="FILE|NAME")
    parser.add_argument("--budget", type=float, default=120.0, metavar="SECONDS")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    options = parser.parse_args()
    out = options.out.resolve()
    os.environ.update(XDG_DATA_HOME=str(out), ALGOSEL_CACHE=str(out / "kernels"))

    from algosel import AlgoselError, selection
    from algosel.tuning import runner

    try:
        outcome = runner.run(
            selection.resolve_device(options.device),
            budget_s=options.budget,
            exclude=options.exclude,
            bare=True,
            began=began,
            progress=print,
        )
    except AlgoselError as error:
        sys.exit(f"error: {error}")
    print(outcome)
    return 0 if outcome.installed else 1


if __name__ == "__main__":
    sys.exit(main())
