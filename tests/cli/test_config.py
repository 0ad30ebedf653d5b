import re
import subprocess
import sys

import pytest
from support.cli import run
from support.models import write_files

from sageserve.config.settings import variables


def test_every_setting_is_shown_with_its_source_and_no_java_is_needed():
    result = run("config", SAGEMAKER_TS_BATCH_SIZE=8, SAGEMAKER_TS_BACH_SIZE=4, PATH="")
    assert result.code == 0
    assert all(variable.name in result.out for variable in variables().values())
    assert re.search(r"^SAGEMAKER_TS_BATCH_SIZE +8 +environment$", result.out, re.MULTILINE)
    assert re.search(r"^SAGEMAKER_TS_MAX_BATCH_DELAY +100 +default$", result.out, re.MULTILINE)
    assert '"batchSize": 8' in result.out
    assert "Did you mean SAGEMAKER_TS_BATCH_SIZE?" in result.err


def test_files_and_flags_are_sources_too(model):
    write_files(model, {"model-config.yaml": "batchSize: 4", "ts.properties": "job_queue_size=7"})
    shown = run("config", model, "--workers", 3, "--json", TS_CONFIG_FILE=model / "ts.properties")
    rows = {row["variable"]: (row["value"], row["source"]) for row in shown.json()["settings"]}
    assert rows["SAGEMAKER_TS_BATCH_SIZE"] == (4, "batchSize in model-config.yaml")
    assert rows["TS_JOB_QUEUE_SIZE"] == (7, "job_queue_size in TS_CONFIG_FILE")
    assert rows["SAGEMAKER_TS_MIN_WORKERS"] == (3, "command line")
    assert '"minWorkers": 3' in shown.json()["properties"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--batch-size", "many"], "--batch-size is 'many', but it must be a whole number"),
        (["-e", "TS_JOB_QUEUE_SIZE=0"], "TS_JOB_QUEUE_SIZE is '0'"),
        (["--engine", "jvm"], "--engine is 'jvm', but it must be"),
        (["-e", "NAME"], "must look like NAME=VALUE"),
    ],
)
def test_a_wrong_value_exits_with_2(arguments, words):
    result = run("config", *arguments)
    assert result.code == 2
    assert words in result.err


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("sageserve.cli.main", {"torch", "numpy", "matplotlib", "aiohttp"}),
        ("sageserve.server.main", {"click", "rich", "aiohttp"}),
    ],
)
def test_no_start_pays_for_what_it_does_not_use(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert unwanted.isdisjoint(imported)


def test_the_direct_engine_has_no_properties_and_an_automatic_delay():
    result = run("config", "--engine", "direct", "--batch-size", 8)
    assert re.search(r"^SAGESERVE_ENGINE +direct +command line$", result.out, re.MULTILINE)
    assert re.search(
        r"^SAGEMAKER_TS_MAX_BATCH_DELAY +automatic +default$", result.out, re.MULTILINE
    )
    assert "inference_address" not in result.out
