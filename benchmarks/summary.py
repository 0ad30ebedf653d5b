"""The opening table: each rival, from sageserve's worst workload against it to its best."""

from benchmarks import markdown
from benchmarks.plan import DIRECT, OURS
from benchmarks.suites import chat, search, serving

_SUITES = {"serving": serving, "search": search, "chat": chat}
# What a rival is compared on, by the first word of its workloads' names.
_TOPICS = {"classify": "Sentiment", "embed": "Embeddings", "rerank": "Reranking", "chat": "Chat"}
_COLUMNS = {
    "Under load, TorchServe engine": (False, OURS),
    "Under load, direct": (False, DIRECT),
    "A lone caller, TorchServe engine": (True, OURS),
    "A lone caller, direct": (True, DIRECT),
}


def by_rival(results):
    """Every `Comparison` of a run, by rival, and the least favourable first."""
    rivals = {}
    for name, suite in _SUITES.items():
        for each in suite.comparisons(results.of(name)):
            rivals.setdefault(each.rival, []).append(each)
    return {rival: sorted(found, key=lambda each: each.gain) for rival, found in rivals.items()}


def select(comparisons, is_lone, engine):
    return [each for each in comparisons if (each.is_lone, each.engine) == (is_lone, engine)]


def table(results):
    rows = [
        [
            rival,
            _topic(found[0].workload),
            *(_span(select(found, *column)) for column in _COLUMNS.values()),
        ]
        for rival, found in by_rival(results).items()
    ]
    heads = ["Speed over", "On", *_COLUMNS]
    return markdown.table("Against what you would pick instead", heads, rows)


def _topic(workload):
    return _TOPICS.get(workload.partition("-")[0], "PyTorch models")


def _span(comparisons):
    if not comparisons:
        return markdown.MISSING
    worst, best = (markdown.times(comparisons[index].gain) for index in (0, -1))
    return best if worst == best else f"{worst} to {best}"
