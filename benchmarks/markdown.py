"""Figures as Markdown. A list holds a figure's rounds, and is empty or None if it is missing."""

from statistics import median, quantiles

MISSING = "-"


def number(value):
    """Three significant digits or the whole number, whichever says more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def times(ratio):
    """A ratio, with two decimals where those tell a win from a loss."""
    decimals = 2 if ratio < 2 else 1 if ratio < 10 else 0
    return f"{ratio:.{decimals}f}\N{MULTIPLICATION SIGN}"


def middle(values):
    return number(median(values)) if values else MISSING


def spread(ratios):
    """The median of the rounds' ratios, with their quartiles in brackets."""
    if len(ratios) == 1:
        return times(ratios[0])
    low, half, high = quantiles(ratios, method="inclusive")
    return f"{times(half)} ({low:.2f}-{high:.2f})"


def table(title, heads, rows):
    """A table under its heading, without the columns in which nothing has been measured."""
    if not rows:
        return ""
    columns = [each for each in zip(heads, *rows, strict=True) if set(each[1:]) != {MISSING}]
    heads, *rows = (f"| {' | '.join(map(str, line))} |\n" for line in zip(*columns, strict=True))
    return f"### {title}\n\n{heads}{'|---' * len(columns)}|\n{''.join(rows)}"
