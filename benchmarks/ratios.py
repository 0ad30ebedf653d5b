"""Each engine's figures, as ratios against the incumbent at its best."""

from statistics import median

from benchmarks import markdown
from benchmarks.plan import BASELINE, CONNECTIONS, DEFAULTS, DIRECT, OURS

_RATE = f"rate {{}} {CONNECTIONS}"
# The suite, the workload and the figure.
MEASURES = {
    "Requests a second, tiny": ("serving", "tiny", _RATE),
    "Requests a second, tiny in batches": ("serving", "tiny-batch", _RATE),
    "Requests a second, wide in batches": ("serving", "wide-batch", _RATE),
    "Requests a second, resnet": ("serving", "resnet", _RATE),
    "Requests a second, MiniLM in batches": ("serving", "minilm-batch", _RATE),
    "Time to the first answer, tiny": ("footprint", "tiny", "first_answer_s {}"),
    "Memory under load, tiny": ("footprint", "tiny", "pss_mb {}"),
    "Time for a multi-model load, tiny": ("multi-model", "loads", "tiny_s {}"),
    "Time for a multi-model load, resnet": ("multi-model", "loads", "resnet_s {}"),
    "Memory for each further tiny model": ("multi-model", "loads", "further_mb {}"),
}


def _ratio(results, contender, suite, workload, figure):
    figures = results.by_workload(suite).get(workload, {})
    ours, theirs, other = (figures.get(figure.format(n)) for n in (contender, BASELINE, DEFAULTS))
    if not (ours and theirs):
        return markdown.MISSING
    if other:  # At times its defaults are its best.
        theirs = max(theirs, other, key=median)
    ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
    return f"{ratio:.3g}\N{MULTIPLICATION SIGN}"


def table(results):
    rows = [
        [label, *(_ratio(results, engine, *source) for engine in (OURS, DIRECT))]
        for label, source in MEASURES.items()
    ]
    measured = [row for row in rows if set(row[1:]) != {markdown.MISSING}]
    heads = ["Measure", "TorchServe engine", "Direct engine"]
    return markdown.table("Against the incumbent at its best", heads, measured)
