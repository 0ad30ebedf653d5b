"""The opening table as a picture, with a dot for each workload."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks import markdown, summary
from benchmarks.plan import DIRECT, ENGINES, OURS

_PANELS = {"Under load": False, "A lone caller": True}
_COLORS = {OURS: "#bc6c00", DIRECT: "#0b5cd5"}
_OFFSETS = {OURS: -0.19, DIRECT: 0.19}  # From the middle of a rival's row.
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)
_LABEL_ROOM = 0.65  # On each side of the dots, as a share of the width that they take.


def draw(results, file):
    rivals = summary.by_rival(results)
    figure = Figure(figsize=(11.5, 1.4 + 0.56 * len(rivals)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (title, is_lone) in zip(panels, _PANELS.items(), strict=True):
        for row, found in enumerate(rivals.values()):
            for engine in ENGINES:
                if comparisons := summary.select(found, is_lone, engine):
                    _draw_span(axes, row + _OFFSETS[engine], comparisons, _COLORS[engine])
        gains = [
            each.gain for found in rivals.values() for each in found if each.is_lone == is_lone
        ]
        _draw_frame(axes, title, [1, *gains], len(rivals))
    panels[0].set_yticks(range(len(rivals)), [rival.replace("`", "") for rival in rivals])
    panels[0].set_ylim(len(rivals) - 0.5, -0.5)
    keys = [
        Line2D([], [], color=_COLORS[each], marker="o", label=ENGINES[each]) for each in ENGINES
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle("sageserve's speed over each rival's, with a dot for each workload")
    figure.savefig(file, dpi=110)


def _draw_span(axes, y, comparisons, color):
    """Draw one engine's gains over one rival, and name the workloads at both ends."""
    gains = [each.gain for each in comparisons]
    axes.plot(gains, [y] * len(gains), color=color, marker="o", markersize=4.5, linewidth=1.2)
    worst, best = comparisons[0], comparisons[-1]
    style = {"textcoords": "offset points", "va": "center", "size": 8.5, "color": color}
    text = f"{markdown.times(best.gain)} {best.workload}"
    axes.annotate(text, (best.gain, y), (6, 0), ha="left", **style)
    if worst is not best:
        text = f"{worst.workload} {markdown.times(worst.gain)}"
        axes.annotate(text, (worst.gain, y), (-6, 0), ha="right", **style)


def _draw_frame(axes, title, gains, rows):
    room = max(max(gains) / min(gains), 2) ** _LABEL_ROOM
    left, right = min(gains) / room, max(gains) * room
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in _TICKS])
    axes.set_xlim(left, right)
    axes.axvspan(left, 1, color="#fbeceb", linewidth=0)
    axes.hlines([row - 0.5 for row in range(1, rows)], left, right, color="#d0d7de", linewidth=0.6)
    axes.set_title(title, loc="left", size="medium", weight="bold")
    axes.set_xlabel("sageserve is slower in the shaded part", loc="left", size="small")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
