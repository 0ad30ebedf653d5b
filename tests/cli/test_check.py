import json
import pstats
import re
import tarfile

import pytest
import torch
from support.cli import run
from support.models import assert_predicts, write_files, write_model

from sageserve.cli.check.dependencies import undeclared

QUICK = ("--workers", 1, "--engine", "direct")
CARELESS = """
import pathlib, torch
import helper

def model_fn(model_dir):
    pathlib.Path(model_dir, "cache.txt").write_text("x")

def predict_fn(data, model):
    return data

def output_fn(prediction, accept):
    return bytes(7_000_000)

def input_df(body, content_type): ...
"""


def test_a_sound_archive_passes(model, sample, tmp_path):
    assert run("package", model, "--output", tmp_path / "model.mar").code == 0
    csv = write_files(tmp_path, {"rows.CSV": "1,2,3,4\n"}) / "rows.CSV"
    result = run("check", tmp_path / "model.mar", "--input", csv, "--workers", 1, "--json")
    report = result.json()
    assert (result.code, report["ok"], report["warnings"], report["error"]) == (0, True, [], None)
    steps = report["steps"]
    assert list(steps) == ["layout", "requirements", "load", "ping", "request", "stop"]
    assert steps["load"]["memory_bytes"] > steps["load"]["worker_memory_bytes"] > 0
    assert steps["request"]["content_type"] == "text/csv"
    assert_predicts(json.loads(steps["request"]["reply"]), [[1, 2, 3, 4]])


def test_what_works_only_on_a_laptop_is_pointed_out(sample, tmp_path):
    model = write_model(tmp_path / "model", CARELESS, {"code/helper.py": "import iniconfig"})
    (model / "link.pt").symlink_to("model.pt")
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(model, ".")
    result = run("check", tmp_path / "model.tar.gz", "-i", sample, "--workers", 1, "--strict")
    assert result.code == 1
    for words in (
        "script code/inference.py",
        "your hooks: model_fn, predict_fn, output_fn",
        "defaults: input_fn",
        "Did you mean input_fn?",
        "code/helper.py imports iniconfig",
        "The reply is 7.0 MB, over the limit of 6 MiB",
        "wrote cache.txt in its own folder",
        "no symbolic links, and this one has link.pt",
        "Failed (--strict) with 5 warnings.",
    ):
        assert words in result.out
    assert "\x1b" not in result.out + result.err


def test_a_fix_of_several_lines_is_shown_once(tmp_path):
    torch.save(torch.nn.Linear(4, 2).state_dict(), tmp_path / "weights.pth")
    result = run("check", tmp_path, "--workers", 2, "--engine", "direct")
    assert result.code == 3
    assert result.out.count("def model_fn") == 1
    assert "    def model_fn(model_dir):" in result.out.splitlines()


DROPOUT = "import torch\ndef predict_fn(d, m): return torch.nn.Dropout()(torch.ones(99))"
ROUNDING = "import random\ndef predict_fn(d, m): return [1 + random.random() / 1e7]"


@pytest.mark.parametrize("accept", ["application/json", "application/x-npy"])
@pytest.mark.parametrize(("script", "code"), [(DROPOUT, 1), (ROUNDING, 0)], ids=["off", "alike"])
def test_answers_that_differ_beyond_rounding(sample, tmp_path, script, code, accept):
    model = write_model(tmp_path / "model", script)
    result = run("check", model, "-i", sample, "--accept", accept, "--strict", *QUICK)
    assert (result.code, "different answers" in result.out) == (code, bool(code))


@pytest.mark.parametrize(("accept", "code"), [("application/json", 1), ("text/csv", 0)])
def test_a_batch_job_needs_a_line_for_each_record(model, tmp_path, accept, code):
    rows = write_files(tmp_path, {"rows.csv": "1,2,3,4\r\n" * 3}) / "rows.csv"
    options = ["--accept", accept, "-e", "SAGEMAKER_BATCH=true", "--strict", *QUICK]
    result = run("check", model, "-i", rows, *options)
    assert (result.code, "3 records and the reply 1 line" in result.out) == (code, bool(code))


def test_packages_of_the_image_can_be_declared(tmp_path):
    model = write_model(tmp_path, "import iniconfig, dotenv\ndef model_fn(_): import elsewhere\n")
    write_files(model, {"code/elsewhere.py": "def late(): import absent"})
    result = run("check", model, "--strict", "--in-image", "PyTest,python_dotenv", *QUICK)
    assert "Failed (--strict) with 1 warning" in result.out
    assert "--in-image absent" in result.out
    assert run("check", model, "--in-image", "a==1").code == 2
    assert run("check", model, "--strict", "--in-image", "pytest dotenv absent", *QUICK).code == 0


def test_a_failed_load_gives_the_cause_and_the_fix(tmp_path):
    model = write_model(tmp_path, "import absent_package")
    result = run("check", model, "--workers", 1)
    assert result.code == 3
    assert "FAIL  load" in result.out
    assert f'File "{model}/code/inference.py", line 1' in result.out
    assert "No module named 'absent_package'" in result.out
    assert "code/requirements.txt" in result.out


def test_a_failed_request_shows_the_scripts_traceback(sample, tmp_path):
    model = write_model(tmp_path / "model", "def predict_fn(data, model): return 1 / 0")
    result = run("check", model, "--input", sample, "--workers", 1, "--json")
    error = result.json()["error"]
    assert (result.code, error["step"]) == (4, "request")
    assert "status 500: ZeroDivisionError" in error["message"]
    assert "line 1, in predict_fn" in error["details"]


def test_a_damaged_archive_fails_at_the_layout(tmp_path):
    result = run("check", write_files(tmp_path, {"m.tar.gz": "junk"}) / "m.tar.gz")
    assert result.code == 3
    assert "FAIL  layout" in result.out
    assert "truncated or corrupt" in result.out


def test_a_machine_without_java_is_not_blamed_on_the_model(model):
    result = run("check", model, PATH="", JAVA_HOME="")
    assert result.code == 1
    assert "FAIL  start" in result.out
    assert "Java" in result.out


def test_an_unknown_extension_needs_a_content_type(model, tmp_path):
    result = run("check", model, "--input", write_files(tmp_path, {"body": "1"}) / "body")
    assert result.code == 2
    assert "--content-type" in result.err


def test_only_imports_that_serving_needs_and_nothing_installs_count(tmp_path):
    script = """
        import os, torch, PIL, yaml, pluggy
        from typing import TYPE_CHECKING
        from parts import net
        try:
            import optional
        except ImportError:
            pass
        if TYPE_CHECKING:
            import typed
        if __name__ == "__main__":
            import training
    """
    files = {
        "inference.py": script,
        "parts/net.py": "from . import layers",
        "parts/layers.py": "def late():\n    import absent.sub\n    import mypy",
        "train.py": "import unused",
        "requirements.txt": "PyTest>=1",
    }
    code = write_files(tmp_path, files)
    found = undeclared(code / "inference.py", [code], code / "requirements.txt", None)
    layers = code / "parts/layers.py"
    assert list(found) == [(layers, "absent", None), (layers, "mypy", "mypy")]


def test_the_direct_engine_is_checked_without_java(model, sample):
    result = run(
        "check", model, "-i", sample, "--engine", "direct", "--json", PATH="", JAVA_HOME=""
    )
    assert result.code == 0
    assert_predicts(json.loads(result.json()["steps"]["request"]["reply"]), [[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("load", "words"),
    [
        ("return torch.ones(25_000_000)", r"=true would save (9\d|1[01]\d)\.\d MB with 2 workers"),
        ("return socket.socketpair()", "=true would not work, because its load has left an open"),
    ],
    ids=["safe", "unsafe"],
)
def test_a_script_is_told_what_one_copy_of_the_weights_would_save(sample, tmp_path, load, words):
    script = f"import socket, torch\ndef model_fn(d): {load}\ndef predict_fn(d, m): return d"
    model = write_model(tmp_path / "model", script)
    result = run("check", model, "-i", sample, "--workers", 2, "--engine", "direct", "--strict")
    assert result.code == 0
    assert re.search(words, " ".join(result.out.split()))


COSTLY = """
import time
def crunch(): time.sleep(0.02)
{} predict_fn(data, model):
    crunch()
    return data
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_each_hooks_share_and_a_profile(sample, tmp_path, kind):
    model, file = write_model(tmp_path / "model", COSTLY.format(kind)), tmp_path / "sample.prof"
    result = run("check", model, "-i", sample, "--profile", file, *QUICK)
    line = r"input_fn (\d+)%, predict_fn (\d+)%, output_fn (\d+)%, the rest (\d+)%"
    assert sum(map(int, re.search(line, result.out).groups())) == pytest.approx(100, abs=2)
    assert (result.code, f"profile in {file}" in result.out) == (0, True)
    functions = pstats.Stats(str(file)).get_stats_profile().func_profiles
    assert functions["crunch"].cumtime >= 0.0199 * int(functions["crunch"].ncalls) > 0


def test_the_report_has_each_hooks_mean_time(sample, tmp_path):
    script = """
        import time
        def predict_fn(data, model):
            time.sleep(0.002)
            return data
    """
    result = run("check", write_model(tmp_path / "model", script), "-i", sample, "--json", *QUICK)
    request = result.json()["steps"]["request"]
    assert list(request["hook_seconds"]) == ["input_fn", "predict_fn", "output_fn"]
    assert 0.002 <= request["hook_seconds"]["predict_fn"] < request["mean_seconds"]


SLOW_AT_FIRST = """
import time
def model_fn(model_dir): return []
def predict_fn(data, calls):
    calls.append(None)
    time.sleep(2.1 if len(calls) <= 2 else 0.003)
    return data
"""


@pytest.mark.parametrize(
    "options",
    [
        ("--engine", "torchserve"),
        ("--engine", "torchserve", "--batch-size", 4),
        ("--engine", "direct"),
    ],
    ids=["torchserve", "batches", "direct"],
)
def test_the_second_figure_is_a_warm_workers(sample, tmp_path, options):
    model = write_model(tmp_path / "model", SLOW_AT_FIRST)
    options += ("--workers", 3, "-e", "SAGESERVE_SHARE_MODEL=false")
    request = run("check", model, "-i", sample, "--json", *options).json()["steps"]["request"]
    assert request["first_seconds"] > 2.1 > request["median_seconds"]
    # One cold call among at most 20 repeats would put the mean above this.
    assert request["hook_seconds"]["predict_fn"] < 2.1 / 20


def test_a_profile_needs_a_sample_and_a_folder(model, sample, tmp_path):
    unfed = run("check", model, "--profile", tmp_path / "a.prof")
    homeless = run("check", model, "-i", sample, "--profile", tmp_path / "gone" / "a.prof")
    assert (unfed.code, "--input FILE" in unfed.err) == (2, True)
    assert (homeless.code, "gone for --profile does not exist" in homeless.err) == (2, True)


def test_the_endpoints_log_settings_do_not_hide_a_traceback(sample, tmp_path):
    model = write_model(tmp_path / "model", "def model_fn(folder): 1 / 0")
    result = run("check", model, "-e", "SAGESERVE_LOG_FORMAT=json", "--json", *QUICK)
    assert (result.code, "in model_fn\\n" in result.out) == (3, True)
