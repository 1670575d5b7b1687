"""Each command as a whole process, from the shell's side: imports, work and exit."""

import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from shutil import copytree, rmtree
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fldp_audit.common.errors import Failure
from fldp_audit.experiments.notebook import Notebook, Result, Table

_REPEATS = 3
_COLUMNS = 50
_ROWS, _FEW_ROWS = 1_000_000, 2000
_DEMO = "--data breast-cancer --clients 3 --epsilon 3 --model mlp --batch-size 8 --local-steps 1"
_TABLE = "--label ill --clients 4 --epsilon 3"
# A word in capitals stands for what `_Inputs` makes of that name. STUDY and BRIEF stand for options.
_COMMANDS = {
    "help": "--help",
    "epsilon": "epsilon --sample-rate 0.01 --noise-multiplier 1 --steps 10000 --delta 1e-5",
    "calibrate": "calibrate --sample-rate 0.01 --epsilon 3 --steps 10000 --delta 1e-5",
    "check": "check STUDY --epsilon 3",
    "train": "train STUDY --epsilon 3 --out new",
    "run": "run STUDY --epsilon 3 BRIEF --out new",
    "audit": "audit RUN --attack membership BRIEF",
    "report": "report RUN",
    "recheck": "recheck REPORT",
    "sweep": "sweep STUDY --epsilon 1,8 --attack loss --out new",
    "demo": f"run {_DEMO} BRIEF --out new",
    "train-large": f"train --data TABLE {_TABLE} --rounds 1 --out new",
    "predict-large": "predict MODEL --data TABLE --out new.csv",
}


def _timed(arguments: list[str], folder: Path) -> float:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "fldp_audit", *arguments], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise Failure(f"fldp-audit {' '.join(arguments)} failed: {done.stderr.strip()[-300:]}")
    return time.perf_counter() - started


class _Inputs:
    """What the commands work on. Each is made when it is first needed, and that is not timed."""

    def __init__(self, home: Path, *, quick: bool) -> None:
        self._home, self.rows = home, _FEW_ROWS if quick else _ROWS
        self._options = {
            "STUDY": "--data breast-cancer --clients 3" if quick else "--data heart",
            "BRIEF": "--audit-seconds 1" if quick else "",
        }

    def spelled_out(self, command: str) -> list[str]:
        return " ".join(self._options.get(word, word) for word in command.split()).split()

    def _write_table(self, name: str, rows: int) -> Path:
        random = np.random.default_rng(0)
        columns = {f"x{k}": random.normal(size=rows).round(4) for k in range(_COLUMNS)}
        is_ill = columns["x0"] + random.normal(size=rows) > 0
        csv.write_csv(pa.table(columns | {"ill": is_ill}), self._home / name)
        return self._home / name

    @cached_property
    def _table(self) -> Path:
        return self._write_table("table.csv", self.rows)

    @cached_property
    def _model(self) -> Path:
        few = self._write_table("few.csv", _FEW_ROWS)
        _timed(f"train --data {few.name} {_TABLE} --out model".split(), self._home)
        return self._home / "model"

    @cached_property
    def _run(self) -> Path:
        _timed(self.spelled_out("run STUDY --epsilon 3 BRIEF --out run"), self._home)
        return self._home / "run"

    @cached_property
    def _report(self) -> Path:
        _timed(["report", str(self._run), "--out", "report.json"], self._home)
        return self._home / "report.json"

    def _argument(self, word: str, scratch: Path) -> Path | str:
        match word:
            case "RUN":  # an audit changes its folder
                return copytree(self._run, scratch / "run")
            case "REPORT":
                return self._report
            case "MODEL":
                return self._model
            case "TABLE":
                return self._table
        return word

    def seconds(self, words: list[str]) -> float:
        (scratch := self._home / "scratch").mkdir()
        seconds = _timed([str(self._argument(word, scratch)) for word in words], scratch)
        rmtree(scratch)
        return seconds


def _row(result: Result) -> list[str]:
    seconds = result["seconds"]
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    return [f"`{result['command']}`", f"{median(seconds):.2f} s", spread]


def conduct(notebook: Notebook) -> list[Table]:
    with TemporaryDirectory() as home:
        inputs, repeats = (
            _Inputs(Path(home), quick=notebook.quick),
            1 if notebook.quick else _REPEATS,
        )

        def work(_: str, command: str) -> Result:
            words = inputs.spelled_out(command)
            seconds = [inputs.seconds(words) for _ in range(repeats)]
            return {"command": " ".join(words).partition(" --out ")[0], "seconds": seconds}

        results = notebook.measure(_COMMANDS, work)
    title = f"Whole processes. TABLE is a CSV file of {inputs.rows:,} rows and {_COLUMNS} columns"
    return [Table(title, ["Command", "Median", "Range"], list(map(_row, results)))]
