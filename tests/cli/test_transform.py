import csv
import gzip
import io
import json
import signal
import subprocess

import numpy as np
import psutil
import pytest
from support.cli import SAGESERVE, run
from support.framing import tfrecord
from support.models import assert_predicts, write_files, write_model
from support.server import clean_environment, until

DIRECT = ("--engine", "direct")
ROWS = [[row, row % 7, -row / 4, 1] for row in range(300)]
TEXT = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
# It answers each line with itself, and does what some lines tell it to.
ECHO = """
import os, pathlib, time

def model_fn(model_dir):
    return None

def transform_fn(model, body, content_type, accept):
    lines = body.splitlines()
    if "raise" in lines:
        raise KeyError("no such shop")
    if "crash" in lines:
        os._exit(9)
    if lines.count("pair") > 1:
        raise MemoryError
    if "hang" in lines:
        pathlib.Path(os.environ["MARKS"], "hanging").touch()
        time.sleep(100)
    if "json" in lines:
        return "[1]", "application/json"
    return "\\n".join(line for line in lines if line != "drop"), accept
"""


def transform(model, data, *options):
    return run("transform", model, data, "--output", data.parent / "out", *options)


def table(file):
    return list(csv.reader(io.StringIO(file.read_text(), newline="")))


def numbers(rows):
    return [list(map(float, row)) for row in rows]


def test_a_folder_is_scored_in_order_in_any_usual_spelling(model, tmp_path):
    matrix = io.BytesIO()
    np.save(matrix, np.float32(ROWS[:2]))
    spellings = {
        "plain.csv": TEXT.encode(),
        "deep/er/packed.csv.gz": gzip.compress(TEXT.encode()),
        "windows.CSV": TEXT.strip().replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.csv": TEXT.encode("utf-16"),
        "padded.csv": f"{TEXT},,,\n,,,\n\n \n".encode(),
        "tabs.tsv": TEXT.replace(",", "\t").encode(),
    }
    others = {"rows.jsonl": "\n".join(map(json.dumps, ROWS)), "m.npy": matrix.getvalue()}
    litter = {".plain.csv.crc": "x", "_SUCCESS": "", "out/old.csv.out": "x"}
    data = write_files(tmp_path / "in", {**spellings, **others, "empty.csv": "", **litter})
    out = data / "out"

    result = run("transform", model, data, "-o", out, "--max-payload-mb", 0.001, "--json")

    assert result.code == 0
    for name in spellings:
        assert_predicts(numbers(table(out / f"{name}.out")), ROWS)
    assert_predicts(list(map(json.loads, (out / "rows.jsonl.out").read_text().splitlines())), ROWS)
    assert_predicts(json.loads((out / "m.npy.out").read_text()), ROWS[:2])
    assert (out / "empty.csv.out").read_bytes() == b""
    files = {file["input"]: file for file in result.json()["files"]}
    assert len(files) == 9
    plain = files[str(data / "plain.csv")]
    assert (plain["records"], plain["requests"]) == (300, len(TEXT) // 1049 + 1)
    old, empty = result.json()["warnings"]
    assert "old.csv.out: not written by this run" in old
    assert (out / "old.csv.out").read_text() == "x"
    assert "empty.csv: no records" in empty


def test_csv_is_filtered_joined_and_filtered_again(model, tmp_path):
    ids = ["007", 'a "b", c', "two\nlines", "é"]
    text = io.StringIO()
    csv.writer(text).writerows(
        [name, *row, "a\nnote"] for name, row in zip(ids, ROWS, strict=False)
    )
    data = write_files(tmp_path, {"rows.csv": text.getvalue().encode()}) / "rows.csv"
    options = ["--input-filter", "$[1:5]", "--join-source", "Input", "--output-filter", "$[0,6:]"]

    result = transform(model, data, *options, *DIRECT)

    rows = table(tmp_path / "out/rows.csv.out")
    assert (result.code, [row[0] for row in rows]) == (0, ids)
    assert_predicts(numbers(row[1:] for row in rows), ROWS[:4])
    assert "rows.csv.out: 4 records in 1 request" in result.out
    assert "$[0,6:] works here, but a real job may refuse it" in result.err
    assert "$[1:5]" not in result.err
    assert "A real job cuts them at the break" in result.err


def test_json_is_joined_a_record_at_a_time(model, tmp_path):
    lines = [f'{{"id": {n}.10, "note": "x", "features": [{row}]}}' for n, row in enumerate(ROWS)]
    files = {"a.jsonl": "\n".join(lines[:5]), "b.json": json.dumps(json.loads(lines[5]), indent=2)}
    options = ["--input-filter", "$.features", "--output-filter", "$['id','SageMakerOutput']"]
    options += ["--join-source", "input", "--strategy", "SingleRecord", "--json"]

    result = transform(model, write_files(tmp_path / "in", files), *options, *DIRECT)

    assert [file["requests"] for file in result.json()["files"]] == [5, 1]
    written = (tmp_path / "out/a.jsonl.out").read_text().splitlines()
    assert [line.partition(",")[0] for line in written] == [f'{{"id":{n}.10' for n in range(5)]
    assert_predicts([json.loads(line)["SageMakerOutput"][0] for line in written], ROWS[:5])
    whole = json.loads((tmp_path / "out/b.json.out").read_text())
    assert list(whole) == ["id", "SageMakerOutput"]
    assert_predicts(whole["SageMakerOutput"], ROWS[5:6])


def test_a_failed_record_is_named_and_its_file_gets_no_output(model, tmp_path):
    lines = TEXT.splitlines()
    files = {
        "a-bad.csv": "\n".join([*lines[:200], "1,2,oops\x1b,4", *lines[200:]]),
        "b-good.csv": TEXT,
        "c-header.csv": "a,b,c,d\n" + TEXT,
        "d-cut.csv.gz": gzip.compress(TEXT.encode())[:-20],
        "e-long.csv": TEXT + "1," * 2000,
        "f-whole.json": json.dumps(ROWS),
        "g-gap.csv": f"{TEXT}\n{TEXT}",
        "h-gap.jsonl": "[1, 2, 3, 4]\n \n[1, 2, 3, 4]",
    }
    data, out = write_files(tmp_path / "in", files), tmp_path / "out"
    write_files(out, {"a-bad.csv.out": "earlier", "b-good.csv.out": "earlier"})

    result = transform(model, data, "--max-payload-mb", 0.001, *DIRECT)

    assert result.code == 4
    assert sorted(file.name for file in out.iterdir()) == [
        ".a-bad.csv.out.previous",
        "b-good.csv.out",
    ]
    assert (out / ".a-bad.csv.out.previous").read_text() == "earlier"
    assert_predicts(numbers(table(out / "b-good.csv.out")), ROWS)
    bad, header, cut, long, whole, csv_gap, json_gap = result.err.splitlines()
    assert "a-bad.csv, line 201: Sent alone, it got status 400" in bad
    assert "oops" in bad
    assert "\x1b" not in bad
    assert "c-header.csv, line 1:" in header
    assert "If it is a header, remove it" in header
    assert "d-cut.csv.gz: it is cut short or damaged" in cut
    assert "e-long.csv, line 301: The record is over the payload limit of 1,049 bytes" in long
    assert "f-whole.json: It is over the payload limit" in whole
    assert "g-gap.csv, line 301: It is blank" in csv_gap
    assert "h-gap.jsonl, line 2: It is blank" in json_gap
    assert "7 files failed" in result.out


def test_what_a_script_does_wrong_is_told_apart(tmp_path):
    words = ["crash", "drop", "json", "pair", "raise"]
    files = {f"{word}.csv": f"a\nb\n{word}\nc\npair\nd\n" for word in words}
    model, data = write_model(tmp_path / "model", ECHO), write_files(tmp_path / "in", files)

    chatty = ("-e", "SAGESERVE_ACCESS_LOG=true", "-e", "SAGESERVE_SLOW_REQUEST_MS=1")
    result = transform(model, data, "--join-source", "Input", "--json", *chatty, *DIRECT)

    errors = dict(zip(words, (file["error"] for file in result.json()["files"]), strict=True))
    places = {word: (error["first"], error["last"]) for word, error in errors.items()}
    assert places == {"crash": (3, 3), "raise": (3, 3)} | dict.fromkeys(words[1:4], (1, 6))
    assert "6 records got 5 lines back" in errors["drop"]["message"]
    assert "The reply is application/json, not text/csv" in errors["json"]["message"]
    assert "Each half of them passes" in errors["pair"]["message"]
    assert "KeyError: 'no such shop'" in errors["raise"]["message"]
    assert "in transform_fn" in errors["raise"]["details"]
    assert (result.code, list((tmp_path / "out").iterdir())) == (4, [])


def test_all_workers_work_at_once_and_the_order_is_kept(tmp_path):
    script = """
        import os, pathlib, time
        def model_fn(model_dir): return None
        def transform_fn(model, body, content_type, accept):
            marks = pathlib.Path(os.environ["MARKS"])
            (marks / str(os.getpid())).touch()
            while len(list(marks.iterdir())) < 3:  # Until all three hold a request.
                time.sleep(0.01)
            time.sleep(0.1 * (body == "0\\n"))
            return body.strip() + "," + os.environ["SAGEMAKER_BATCH_STRATEGY"], accept
    """
    (tmp_path / "marks").mkdir()
    data = write_files(tmp_path, {"n.csv": "".join(f"{n}\n" for n in range(200))}) / "n.csv"
    options = ["--strategy", "single-record", "--workers", 3, "--timeout", 30]
    # The queue is too short for what is sent ahead, which must cost no record.
    options += ["-e", f"MARKS={tmp_path}/marks", "-e", "TS_JOB_QUEUE_SIZE=1"]

    assert transform(write_model(tmp_path / "model", script), data, *options, *DIRECT).code == 0
    assert table(tmp_path / "out/n.csv.out") == [[str(n), "SINGLE_RECORD"] for n in range(200)]


def test_a_concurrent_worker_gets_a_request_for_each_place(tmp_path):
    script = """
        import threading
        def model_fn(model_dir): return threading.Barrier(8, timeout=30)
        def transform_fn(all_eight, body, content_type, accept):
            all_eight.wait()
            return body, accept
    """
    data = write_files(tmp_path, {"n.csv": "".join(f"{n}\n" for n in range(16))}) / "n.csv"
    options = ["--strategy", "SingleRecord", "--workers", 1, "--concurrency", 8]
    assert transform(write_model(tmp_path / "model", script), data, *options).code == 0
    assert table(tmp_path / "out/n.csv.out") == [[str(n)] for n in range(16)]


def test_a_blank_line_of_plain_text_keeps_its_place(tmp_path):
    script = """
        def model_fn(model_dir): return None
        def transform_fn(model, body, content_type, accept):
            return "\\n".join(str(len(line)) for line in body.splitlines()), "text/plain"
    """
    data = write_files(tmp_path, {"t.txt": "one\n\nthree\n\n"}) / "t.txt"
    result = transform(write_model(tmp_path / "m", script), data, "--split-type", "Line", *DIRECT)
    assert (result.code, (tmp_path / "out/t.txt.out").read_text()) == (0, "3\n0\n5\n")


def test_a_file_that_is_sent_as_gzip_stays_packed(tmp_path):
    script = """
        import gzip
        def model_fn(model_dir): return None
        def transform_fn(model, body, content_type, accept):
            return gzip.decompress(body), "text/plain"
    """
    data = write_files(tmp_path, {"scan.gz": gzip.compress(b"inside")}) / "scan.gz"
    options = ["--content-type", "application/x-gzip", *DIRECT]
    result = transform(write_model(tmp_path / "model", script), data, *options)
    assert (result.code, (tmp_path / "out/scan.gz.out").read_text()) == (0, "inside")


def test_binary_records_are_sent_bare_and_their_replies_joined_as_bytes(tmp_path):
    script = "def model_fn(d): pass\ndef transform_fn(m, body, t, a): return body[::-1], t"
    data = write_files(tmp_path, {"r": tfrecord(b"ab\xff") + tfrecord(b"cd")}) / "r"
    options = ["--split-type", "TFRecord", "--strategy", "SingleRecord", "--content-type", "a/b"]
    result = transform(write_model(tmp_path / "model", script), data, *options, *DIRECT)
    assert (result.code, (tmp_path / "out/r.out").read_bytes()) == (0, b"\xffbadc")
    assert "several replies with nothing between them" in result.err


def contents(folder):
    files = (file for file in folder.iterdir() if file.suffix != ".partial")
    return {file.name: file.read_text() for file in files}


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("command", signal.SIGINT, 130),
        ("command", signal.SIGTERM, 143),
        ("command", signal.SIGKILL, -9),
        ("server", signal.SIGKILL, 1),
    ],
)
def test_a_run_that_is_cut_off_leaves_only_its_own_whole_outputs(tmp_path, victim, number, code):
    data = write_files(tmp_path / "in", {"a.csv": "x\n", "b.csv": "x\nhang\ny\n", "c.csv": "z\n"})
    unrelated = {"notes.txt": "mine", "a.csv.out.previous": "mine", "b.csv.out.previous": "mine"}
    earlier = {f"{name}.csv.out": "earlier" for name in "abc"}
    model, out = write_model(tmp_path / "model", ECHO), tmp_path / "out"
    write_files(out, earlier | unrelated)
    # A shell's background job would pass on an ignored SIGINT.
    command = ["env", "--default-signal=INT", SAGESERVE, "transform", model, data, "-o", out]
    command += ["--strategy", "SingleRecord", *DIRECT]
    environment = clean_environment() | {"MARKS": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            until(lambda: (tmp_path / "hanging").exists() and (out / "a.csv.out").exists())
            until(lambda: not (out / ".a.csv.out.previous").exists())
            target = psutil.Process(process.pid)
            (target if victim == "command" else target.children()[0]).send_signal(number)
            said = process.communicate(timeout=60)[0]
        finally:
            process.kill()

    hidden = {".b.csv.out.previous": "earlier", ".c.csv.out.previous": "earlier"}
    assert (process.returncode, contents(out)) == (code, {"a.csv.out": "x\n"} | hidden | unrelated)
    assert ("SIGKILL" in said) == (victim == "server")
    if code > 0:
        assert not list(out.glob("*.partial"))
        assert "a.csv.out: 1 record in 1 request" in said
        assert f"c.csv: not finished. An earlier run's output is now {out}/.c.csv.out.prev" in said
        assert "The run ended early, and left 2 files unscored." in said


def test_an_earlier_output_is_hidden_by_a_failed_load_and_kept_until_it_is_replaced(tmp_path):
    data = write_files(tmp_path, {"a.csv": "x\n", "out/a.csv.out": "earlier"}) / "a.csv"
    out, hidden = tmp_path / "out", ".a.csv.out.previous"

    result = transform(write_model(tmp_path / "broken", "import absent"), data, "--json", *DIRECT)
    (file,) = result.json()["files"]
    assert (result.code, result.json()["ok"], contents(out)) == (3, False, {hidden: "earlier"})
    assert (file["status"], file["output"]) == ("unfinished", None)
    assert file["previous_output"] == str(out / hidden)

    result = transform(write_model(tmp_path / "model", ECHO), data, *DIRECT)
    assert (result.code, result.err, contents(out)) == (0, "", {"a.csv.out": "x\n"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--input-filter", "$.id"], "does not fit CSV"),
        (["--output-filter", "$..id"], "more than a job can take"),
        (["--join-source", "Input", "--accept", "application/json"], "cannot join text/csv with"),
        (["--join-source", "Input", "--split-type", "None"], "needs --split-type Line"),
        (["--input-filter", "$[1:]", "--content-type", "image/png"], "needs CSV, JSON or JSON"),
        (["--max-payload-mb", "101"], "up to 100"),
        (["--accept", "a\r\nb: c"], "must be a media type"),
        (["--output", "{}"], "--output is the input folder"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_load(tmp_path, options, words):
    data = write_files(tmp_path / "in", {"rows.csv": TEXT})
    result = transform(tmp_path, data, *(option.format(data) for option in options))
    assert (result.code, words in result.err) == (2, True)
