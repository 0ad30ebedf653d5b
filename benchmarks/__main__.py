"""Measure sageserve beside other servers, and print the results as Markdown."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import environments, isolation, machine, summary
from benchmarks.plan import MODELS, WORK, Failed, Plan
from benchmarks.results import Results
from benchmarks.suites import (
    adapters,
    chat,
    concurrency,
    cpu,
    footprint,
    latency,
    llama_tuning,
    multi_model,
    optimize,
    search,
    serving,
    sharing,
)

SUITES = {
    "serving": serving,
    "latency": latency,
    "footprint": footprint,
    "search": search,
    "llama-tuning": llama_tuning,
    "chat": chat,
    "optimize": optimize,
    "multi-model": multi_model,
    "adapters": adapters,
    "concurrency": concurrency,
    "sharing": sharing,
    "cpu": cpu,
}


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments():
    steps = [step for suite in SUITES.values() for step in suite.steps(Plan(commit="HEAD"))]
    workloads = dict.fromkeys(step.workload for step in steps)
    contenders = dict.fromkeys(name for step in steps for name in step.contenders)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--only", action="append", choices=contenders, help="may be repeated")
    add("--workload", action="append", choices=workloads, help="may be repeated")
    add("--seconds", type=positive, default=3, help="scales the timed load (default: 3)")
    add("--repeats", type=positive, default=3, help="scales the number of rounds (default: 3)")
    add("--commit", metavar="REV", help="add this commit of sageserve to the serving suite")
    add("--prepare", action="store_true", help="install and write models, but measure nothing")
    add("--results", metavar="FILE", type=Path, default=WORK / "results.json", help="the figures")
    add("--resume", action="store_true", help="keep that file, and measure only what it lacks")
    add("--report", action="store_true", help="print that file, and measure nothing")
    add("--chart", metavar="FILE", help="draw the opening table")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if args.report and not args.results.exists():
        parser.error(f"there are no results in {args.results}")
    return args


def choose_steps(args):
    """The steps that the command line asks for, each after its suite's name."""
    plan = Plan(args.only, args.seconds, args.repeats, args.commit)
    steps = [
        (suite, step)
        for suite in args.suites or SUITES
        for step in SUITES[suite].steps(plan)
        if plan.select(step.contenders) and (not args.workload or step.workload in args.workload)
    ]
    if not steps:
        sys.exit("Those suites have no measurement with that --only and --workload.")
    return steps


def prepare(steps, commit):
    for name in sorted({environments.of(each) for _, step in steps for each in step.contenders}):
        environments.install(name, commit)
    for name in sorted({step.model for _, step in steps if not (MODELS / step.model).exists()}):
        from benchmarks import models  # Only here, since it imports torch.

        models.write(name)


def begin_results(file, resumes):
    """The results to add to: none yet, or those of the run that is resumed."""
    results = Results(machine.describe())
    if not (resumes and file.exists()):
        return results
    earlier = Results.read(file)
    if earlier.machine != results.machine:
        sys.exit(f"{file} was measured on {earlier.machine}, but this is {results.machine}.")
    return earlier


def measure(steps, results, file):
    """Take the steps that `results` lacks, saving after each. Returns those that have failed."""
    failed = []
    results.write(file)
    for number, (suite, step) in enumerate(steps, 1):
        if step.workload in results.of(suite):
            continue
        name, began = f"{suite} {step.workload}", time.monotonic()
        print(f"[{number}/{len(steps)}] {name}", end=": ", file=sys.stderr, flush=True)
        try:
            results.add(suite, step.workload, step.measure())
        except (Failed, ConnectionError) as error:
            failed.append(name)
            print(f"FAILED. {error}", file=sys.stderr)
        else:
            results.write(file)
            print(f"took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return failed


def report(results):
    parts = [
        f"Measured on {results.machine}.\n"
        "Figures are medians over the rounds. Brackets hold the quartiles of a ratio.\n",
        summary.table(results),
        *(table for name, suite in SUITES.items() for table in suite.tables(results.of(name))),
    ]
    return "\n".join(filter(None, parts))


def main():
    args, failed = parse_arguments(), []
    if not args.report:
        steps = choose_steps(args)
        if not isolation.is_inside():
            prepare(steps, args.commit)  # This needs the network.
            if args.prepare:
                return
            isolation.enter()
        isolation.settle_in()
        failed = measure(steps, begin_results(args.results, args.resume), args.results)
    results = Results.read(args.results)
    print(report(results))
    if args.chart:
        from benchmarks import chart  # Only here, since it imports matplotlib.

        chart.draw(results, args.chart)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. Add --resume to measure only those again.")


if __name__ == "__main__":
    main()
