"""Draw `tune`'s trials as throughput against p99 latency, with a line for each."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from sageserve.cli.tune.search import Verdict
from sageserve.cli.tune.trials import Trial


def draw(trials: list[Trial], verdict: Verdict, title: str, file: Path) -> None:
    figure = Figure(figsize=(8, 5.2), dpi=150, layout="constrained")
    axes = figure.subplots()

    def line(trial: Trial, color: str, label: str, width: float) -> None:
        x, y = [p.p99_ms for p in trial.points], [p.per_second for p in trial.points]
        axes.plot(x, y, "o-", color=color, label=label, linewidth=width, markersize=2 + 1.5 * width)

    best, default = verdict.best, verdict.default
    others = [t for t in trials if t.points and t is not best and t is not default]
    for number, trial in enumerate(others):
        line(trial, "#b8bec6", "_" if number else "Other runs", 1)  # "_" stays out of the legend.
    line(default, "#2166ac", f"Defaults: {default.choice}", 2)
    if best is not default:
        line(best, "#d95f02", f"{'Best' if best.meets_target else 'Nearest'}: {best.choice}", 2)
    if best.meets_target and (point := best.point):
        label = f"{point.per_second:,.1f} a second at {point.p99_ms:.1f} ms"
        axes.plot(point.p99_ms, point.per_second, "ko", markersize=13, mfc="none", label=label)
    target = best.target_ms
    axes.axvline(target, color="black", ls="--", lw=1, label=f"Target: {target:g} ms")

    axes.set_xscale("log")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set(xlabel="p99 latency (ms)", ylabel="Requests a second")
    axes.set_title(f"{title}: each line is one server, with more and more callers", loc="left")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.grid(color="#eceef0")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(file)
