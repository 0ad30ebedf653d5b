"""Capacity and memory as a picture."""

from statistics import median

from matplotlib.figure import Figure

from benchmarks import markdown
from benchmarks.contenders import SERVERS
from benchmarks.plan import DIRECT, LIMIT, OURS
from benchmarks.suites.serving import rates

WORKLOADS = ("tiny", "tiny-batch", "wide-batch", "resnet", "minilm-batch")


def draw(results, file):
    serving, footprint = map(results.by_workload, ("serving", "footprint"))
    panels = {f"{name}: requests a second": rates(serving.get(name, {})) for name in WORKLOADS}
    memory = {name: footprint.get("tiny", {}).get(f"pss_mb {name}") for name in SERVERS}
    panels["tiny: memory, MB (less is better)"] = memory
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    grid = figure.subplots(2, 3, sharey=True, gridspec_kw={"hspace": 0.1})
    for axes, (title, runs) in zip(grid.flat, panels.items(), strict=True):
        _panel(axes, title, runs)
    grid[0, 0].set_yticks(range(len(SERVERS)), SERVERS)
    grid[0, 0].set_ylim(len(SERVERS) - 0.5, -0.5)
    figure.supxlabel("Bars are medians; lines span the lowest and highest run.", size="small")
    figure.savefig(file, dpi=110)


def _panel(axes, title, runs):
    widest = max((max(runs[server]) for server in SERVERS if runs.get(server)), default=1)
    for row, server in enumerate(SERVERS):
        if values := runs.get(server):
            color = "#1f6feb" if server in (OURS, DIRECT) else "#b6bec8"
            axes.barh(row, median(values), color=color)
            axes.hlines(row, min(values), max(values), color="#24292f", linewidth=1)
            axes.text(max(values) + widest / 50, row, markdown.number(median(values)), va="center")
    # In words, since a bar for a tiny model's limit would flatten all the others.
    if runs.get(LIMIT):
        axes.set_xlabel(f"The bare model: {markdown.number(median(runs[LIMIT]))}", loc="left")
    axes.set_title(title, loc="left", size="medium", weight="bold")
    axes.set(xlim=(0, widest * 1.2), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
