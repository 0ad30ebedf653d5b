"""Stored figures. A measurement replaces only its own file, so that partial runs add up."""

import json

from benchmarks.plan import WORK

FOLDER = WORK / "results"


def _file(suite, workload, contender):
    return FOLDER / suite / workload / f"{contender}.json"


def save(suite, workload, contender, figures):
    file = _file(suite, workload, contender)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(figures, indent=2))


def forget(suite, workload, contender):
    _file(suite, workload, contender).unlink(missing_ok=True)


def read(suite):
    """The figures by workload and contender. Each figure is a list, with a value for each run."""
    return {
        (file.parent.name, file.stem): json.loads(file.read_text())
        for file in sorted(FOLDER.glob(f"{suite}/*/*.json"))
    }
