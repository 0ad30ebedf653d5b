"""One run's figures, as a file."""

import json
from dataclasses import dataclass, field


@dataclass
class Results:
    machine: str
    # The figures by suite and workload. Each figure is a list, with a value for each round.
    suites: dict = field(default_factory=dict)

    @classmethod
    def read(cls, file):
        return cls(**json.loads(file.read_text()))

    def write(self, file):
        """Replace the file in one step, so that an interruption leaves a whole one."""
        unfinished = file.with_name(f"{file.name}.unfinished")
        unfinished.write_text(json.dumps(vars(self)))
        unfinished.replace(file)

    def add(self, suite, workload, figures):
        self.suites.setdefault(suite, {})[workload] = figures

    def of(self, suite):
        """A suite's figures by workload."""
        return self.suites.get(suite, {})
