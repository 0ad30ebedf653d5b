"""sageserve's targets, as ratios of medians against the incumbent at its best."""

from dataclasses import dataclass
from statistics import median

from benchmarks import markdown, results
from benchmarks.plan import BASELINE, DEFAULTS, LIMIT, OURS

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Bound:
    factor: float
    against: str = BASELINE

    def __str__(self):
        factor = "" if self.factor == 1 else f"{self.factor:g}{TIMES}"
        return factor if self.against == BASELINE else f"{factor} {self.against}".strip()


MOSEC = Bound(1, "mosec")


@dataclass(frozen=True)
class Target:
    label: str
    source: str  # The suite, the workload and the figure.
    must: float
    aims: tuple[Bound, ...] = ()
    is_speed: bool = False  # The figure is a time, and the ratio says how many times faster.

    def ratio(self, against):
        suite, workload, figure = self.source.split()
        stored = results.read(suite)
        try:
            ours, theirs = (median(stored[workload, name][figure]) for name in (OURS, against))
        except KeyError:
            return None
        if against == BASELINE and figure == "rate" and (other := stored.get((workload, DEFAULTS))):
            theirs = max(theirs, median(other[figure]))  # At times its defaults are its best.
        return theirs / ours if self.is_speed else ours / theirs

    def verdict(self, bound):
        ratio = self.ratio(bound.against)
        if ratio is None:
            return f"{bound}: not measured"
        # A target that must reach less than 1 is a cost, so its bounds are ceilings.
        is_met = ratio <= bound.factor if self.must < 1 else ratio >= bound.factor
        detail = "" if bound.against == BASELINE else f" ({ratio:.2f}{TIMES})"
        return f"{bound}: {'met' if is_met else '**missed**'}{detail}"


TARGETS = [
    Target("tiny, requests a second", "serving tiny rate", 3, (Bound(6),)),
    Target("wide, batch 16", "serving wide-batch rate", 3, (MOSEC,)),
    Target("resnet, NPY", "serving resnet rate", 1.25, (MOSEC, Bound(0.9, LIMIT))),
    Target("MiniLM, batch 16", "serving minilm-batch rate", 2, (MOSEC,)),
    Target("Start to first answer, tiny", "startup tiny first_answer_s", 0.65, (Bound(0.4),)),
    Target("Memory under load, tiny", "serving tiny pss_mb", 0.65, (Bound(0.5),)),
    Target("Multi-model load speed, tiny", "multi-model loads tiny_s", 8, is_speed=True),
    Target("Multi-model load speed, resnet", "multi-model loads resnet_s", 4, is_speed=True),
    Target("Memory for each further tiny model", "multi-model loads further_mb", 0.2),
    Target("Packaging speed, against `tar czf`", "packaging tar.gz seconds", 5, is_speed=True),
    Target("Packaging speed, against the archiver", "packaging mar seconds", 5, is_speed=True),
]


def table():
    rows = [
        [
            target.label,
            f"{ratio:.2f}{TIMES}",
            target.verdict(Bound(target.must)),
            "; ".join(map(target.verdict, target.aims)) or markdown.MISSING,
        ]
        for target in TARGETS
        if (ratio := target.ratio(BASELINE)) is not None
    ]
    heads = ["Measure", "Ratio", "Must reach", "Aim"]
    return markdown.table("Against the incumbent at its best", heads, rows)
