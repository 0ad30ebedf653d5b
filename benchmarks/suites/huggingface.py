"""DistilBERT with no script, beside AWS's Hugging Face toolkit."""

from functools import partial
from statistics import median

from benchmarks import markdown, turns
from benchmarks.plan import CONNECTIONS, DIRECT, NO_SETTINGS, OURS, TOOLKIT, Workload

TEXTS = ("short-texts", "skewed-texts", "mixed-texts")
EVERYONE = f"{OURS}+{TOOLKIT}"
TOOLKITS = {"Toolkit, 2 workers": 2, "Toolkit, 1 worker": 1}


def _entrants(model):
    return {
        "TorchServe engine": (OURS, Workload(model, **NO_SETTINGS)),
        "Direct engine": (DIRECT, Workload(model, **NO_SETTINGS)),
        "Direct, no batches": (DIRECT, Workload(model, batch_size=1)),
        **{label: (TOOLKIT, Workload(model, workers=count)) for label, count in TOOLKITS.items()},
    }


def measurements(plan):
    for name in TEXTS:
        yield name, EVERYONE, name, partial(turns.measure, _entrants(name), [CONNECTIONS], plan)


def tables(results):
    rows = []
    for name in TEXTS:
        for label in _entrants(name) if (figures := results.get((name, EVERYONE))) else ():
            rates = figures[f"rate {label} {CONNECTIONS}"]
            best = max(TOOLKITS, key=lambda each: median(figures[f"rate {each} {CONNECTIONS}"]))
            ratio = turns.ratio(figures, "rate", CONNECTIONS, label, best)
            rows.append([name, label, markdown.spread(rates), f"{ratio:.2f}"])
    heads = ["Workload", "Server", "Requests a second", "Over the toolkit at its best"]
    yield markdown.table("DistilBERT with no script", heads, rows)
