"""Ratios between servers that have taken turns.

A figure's key is its name, a server's label and the number of callers, such as "rate mosec 32".
"""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Comparison:
    """How many times faster than a rival at its best an engine is on one workload."""

    rival: str
    workload: str
    engine: str
    is_lone: bool  # It is about one caller at a time, and not about the rate under load.
    gain: float


def ratios(figures, name, crowd, label, against):
    """One server's figure over another's, for each round."""
    ours, theirs = (figures[f"{name} {each} {crowd}"] for each in (label, against))
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def best(figures, name, crowd, labels):
    """The label with the highest rate or the lowest time, or None if none has been measured."""
    measured = [label for label in labels if f"{name} {label} {crowd}" in figures]
    choose = max if name == "rate" else min
    return choose(
        measured, key=lambda each: median(figures[f"{name} {each} {crowd}"]), default=None
    )


def compare(figures, name, crowd, workload, engines, rivals):
    """Yield a `Comparison` of each engine with each rival.

    `engines` has each engine's label, and `rivals` has the labels of each rival's set-ups.
    """
    for rival, setups in rivals.items():
        theirs = best(figures, name, crowd, setups)
        for engine, ours in engines.items():
            if theirs and f"{name} {ours} {crowd}" in figures:
                ratio = median(ratios(figures, name, crowd, ours, theirs))
                gain = ratio if name == "rate" else 1 / ratio
                yield Comparison(rival, workload, engine, crowd == 1, gain)
