"""One run's figures. Runs never add up, since the machine's speed drifts between them."""

import json
from dataclasses import dataclass, field


@dataclass
class Results:
    machine: str
    # A suite, a workload, the contenders and their figures. A figure is a list, by round.
    rows: list = field(default_factory=list)

    @classmethod
    def read(cls, file):
        return cls(**json.loads(file.read_text()))

    def write(self, file):
        file.write_text(json.dumps(vars(self)))

    def of(self, suite):
        """The figures by workload and contenders."""
        return {(row[1], row[2]): row[3] for row in self.rows if row[0] == suite}

    def by_workload(self, suite):
        """For a suite that measures all of a workload's contenders together."""
        return {workload: figures for (workload, _), figures in self.of(suite).items()}
