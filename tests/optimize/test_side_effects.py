"""A `forward` is refused if it reads something that an artifact would freeze."""

import pytest
from support.artifacts import numbers, scripted

from sageserve.cli.optimize.builder.main import run
from sageserve.cli.optimize.job import BuildJob
from sageserve.cli.sample import Sample

NETWORK = """
    import datetime, functools, logging, pathlib, random, time
    @functools.cache
    def size_of(file):
        return len(pathlib.Path(file).read_text())
    class Net(nn.Module):
        def forward(self, x):
            {}
"""


def refusal_of(folder, forward):
    """Load a model and record its calls, but build no candidate."""
    model = scripted(folder / "model", NETWORK.format(forward))
    sample = Sample(str(numbers(1, 4)).encode(), {"Content-Type": "application/json"})
    run(job := BuildJob(model, [sample], [], 1e-4, folder))
    return job.refusal.read_text() if job.refusal.exists() else ""


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return x * datetime.datetime.now().hour", "reads the clock"),
        ("return x * datetime.date.today().day", "reads the clock"),
        ("return x * (time.time() // 86400)", "reads the clock"),
        ("return x * len(pathlib.Path(__file__).read_text())", "opens a file"),
        ("return x * random.choice([1] * 999 + [2])", "random numbers"),
    ],
)
def test_a_forward_that_reads_the_world_is_refused(tmp_path, forward, reason):
    assert reason in refusal_of(tmp_path, forward)


@pytest.mark.parametrize(
    "forward",
    [
        "logging.getLogger('net').warning('%s', time.perf_counter()); return x * 2",
        "return x * size_of(__file__)",
    ],
)
def test_logging_timing_and_reading_a_file_once_are_not(tmp_path, forward):
    assert refusal_of(tmp_path, forward) == ""
