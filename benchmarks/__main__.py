"""Measure sageserve beside other servers, and print all stored results as Markdown."""

import argparse
import sys
import time

from benchmarks import contenders, environments, isolation, machine, ratios, results
from benchmarks.plan import EARLIER, MODELS, Failed, Plan
from benchmarks.suites import (
    batch_delay,
    bodies,
    concurrency,
    engines,
    huggingface,
    multi_model,
    packaging,
    serving,
    sharing,
    startup,
)

SUITES = {
    "serving": serving,
    "engines": engines,
    "batch-delay": batch_delay,
    "concurrency": concurrency,
    "huggingface": huggingface,
    "multi-model": multi_model,
    "packaging": packaging,
    "startup": startup,
    "sharing": sharing,
    "bodies": bodies,
}


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments():
    workloads = {row[0]: None for suite in SUITES.values() for row in suite.measurements(None)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--only", action="append", choices=serving.CONTENDERS, help="may be repeated")
    add("--workload", action="append", choices=workloads, help="may be repeated")
    add("--seconds", type=positive, default=3, help="the length of a run (default: 3)")
    add("--repeats", type=positive, default=3, help="runs of each measurement (default: 3)")
    add("--commit", metavar="REV", help="add this commit to the suite `engines`")
    add("--prepare", action="store_true", help="install and write models, but measure nothing")
    add("--report", action="store_true", help="measure only the suites that are named, if any")
    add("--chart", metavar="FILE", help="as --report, and draw the serving results")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if not (args.suites or args.report or args.chart):
        args.suites = list(SUITES)
    return args


def prepare(steps, commit):
    names = [name for key, _, _ in steps for name in key[2].split("+")] + [EARLIER] * bool(commit)
    for name in sorted(set(map(contenders.environment_of, names))):
        environments.install(name, commit)
    for name in sorted({model for _, model, _ in steps if not (MODELS / model).exists()}):
        from benchmarks import models  # Only here, since it imports torch.

        models.write(name)


def measure(steps):
    """Returns the steps that failed. The others still run."""
    failed, where = [], machine.describe()
    for number, (key, _, action) in enumerate(steps, 1):
        print(f"[{number}/{len(steps)}]", *key, end=": ", file=sys.stderr, flush=True)
        began = time.monotonic()
        try:
            results.save(*key, action() | {"machine": where})
            print(f"took {time.monotonic() - began:.0f} s", file=sys.stderr)
        except Failed as error:
            results.forget(*key)  # An older figure must not pass for this run's.
            failed.append(" ".join(key))
            print(f"FAILED. {error}", file=sys.stderr)
    return failed


def report():
    stored = {name: results.read(name) for name in SUITES}
    machines = {figures["machine"] for suite in stored.values() for figures in suite.values()}
    if not machines:
        return "There are no stored results."
    parts = [
        f"Measured on {'; and on '.join(sorted(machines))}.\n"
        "Figures are medians, with the lowest and highest run in brackets.\n",
        ratios.table(),
        *(table for name, suite in SUITES.items() for table in suite.tables(stored[name])),
    ]
    return "\n".join(filter(None, parts))


def main():
    args = parse_arguments()
    plan = Plan(args.only, args.workload, args.seconds, args.repeats, args.commit)
    steps = [
        ((suite, workload, contender), model, action)
        for suite in args.suites
        for workload, contender, model, action in SUITES[suite].measurements(plan)
        if plan.includes(workload, contender)
    ]
    if args.suites and not steps:
        sys.exit("Those suites have no measurement with that --only and --workload.")

    failed = []
    if steps:
        if not isolation.is_inside():
            prepare(steps, args.commit)  # This needs the network.
            if args.prepare:
                return
            isolation.enter()
        isolation.settle_in()
        failed = measure(steps)
    print(report())
    if args.chart:
        from benchmarks import chart  # Only here, since it imports matplotlib.

        chart.draw(args.chart)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
