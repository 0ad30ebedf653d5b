import gzip
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from support.capture import CSV, NPY, event, npy
from support.cli import run
from support.mock_server import mock_server, point_aws_at
from support.models import base_with, expected, write_files, write_model
from support.server import Server, free_port

from sageserve.cli.compare.cases import read_capture
from sageserve.cli.data_files import InputError

DIRECT = ("--engine", "direct")
ROWS = [[1, 2, 3, 4], [5, 6, 7, 8]]
ANSWER = expected(ROWS).tolist()
GOOD = event("good", ROWS, json.dumps(ANSWER, indent=2))
ONE_ROW = event("one-row", "1,2,3,4", ANSWER[0], sent=CSV)


def test_a_capture_tree_matches_by_value(model, tmp_path):
    as_csv = "".join(",".join(f"{value:.7e}" for value in row) + "\r\n" for row in ANSWER)
    as_lines = "\n".join(map(json.dumps, ANSWER))
    files = {
        "AllTraffic/2026/01/01/00/a.jsonl": (GOOD + "\n" + GOOD.strip()).encode("utf-8-sig"),
        "AllTraffic/2026/01/01/01/b.jsonl.gz": gzip.compress(
            event("npy", npy(ROWS, "f4"), npy(ANSWER, ">f8"), NPY, NPY).encode()
        ),
        "c.jsonl": event("csv", "1,2,3,4\n5,6,7,8", as_csv, CSV, "text/csv; charset=utf-8")
        + GOOD * 193
        + GOOD[:50]
        + "\n"
        + event("half", ROWS, None)
        + event("lines", ROWS, as_lines, got="application/jsonlines"),
    }
    result = run("compare", model, "--capture", write_files(tmp_path / "capture", files))
    assert result.code == 0
    assert "198 of 198 requests got the same reply. 2 more could not be compared." in result.out
    assert "c.jsonl:195: it is not JSON" in result.out
    assert "c.jsonl:196: it has no reply" in result.out


def test_differences_are_grouped_placed_and_explained(model, tmp_path):
    off = [ANSWER[0], [*ANSWER[1][:2], ANSWER[1][2] + 0.5]]
    lines = [
        GOOD,
        event("pickle", npy([{"a": 1}]), ANSWER, sent=NPY),
        event("gap", "1,,3,4", ANSWER, sent=CSV),
        event("text", ROWS, [["a", *ANSWER[0][1:]], ANSWER[1]]),
        ONE_ROW,
        *(event(f"off-{n}\x1b[2J", ROWS, off) for n in range(5)),
    ]
    capture = write_files(tmp_path, {"c.jsonl": "".join(lines)}) / "c.jsonl"

    result = run("compare", model, "--capture", capture, "--json", *DIRECT)

    report = result.json()
    assert (result.code, report["ok"], report["matched"], report["different"]) == (6, False, 1, 9)
    found = report["differences"]
    counts = {kind: group["count"] for kind, group in found.items()}
    assert counts == {"status": 2, "type": 1, "shape": 1, "value": 5}
    first, *others = found["value"]["examples"]
    assert (first["event_id"], first["source"], len(others)) == ("off-0\x1b[2J", f"{capture}:6", 2)
    assert (first["place"], float(first["old"])) == ("$[1][2]", off[1][2])
    assert float(first["new"]) == pytest.approx(ANSWER[1][2])
    pickle, gap = (hint["text"] for hint in found["status"]["hints"])
    assert "SAGESERVE_ALLOW_PICKLE=true" in pickle
    assert "write input_fn" in gap
    assert found["type"]["hints"] == found["value"]["hints"] == []

    # The way out that it gives for one CSV row must be one.
    cure = found["shape"]["hints"][0]["text"].partition("add to the script: ")[2]
    capture.write_text(ONE_ROW + lines[-1] + GOOD)
    cured = write_model(tmp_path / "cured", cure)
    result = run("compare", cured, "--capture", capture, "--limit", 2, *DIRECT)
    assert "1 of 2 requests got the same reply." in result.out
    assert "Different value: 1\n  off-4\\x1b[2J (" in result.out
    assert "    at   $[1][2]\n" in result.out


def test_recorded_headers_are_replayed_and_fields_ignored(tmp_path):
    script = """
        import time
        def predict_fn(data, model, context):
            header = lambda name: context.get_request_header(0, "X-Amzn-SageMaker-" + name)
            seen = [header("Inference-Id"), header("Custom-Attributes")]
            return {"seen": seen, "score": 1.0, "meta": {"at": time.time()}}
    """
    reply = {"meta": {"at": 0}, "score": 1.001, "seen": ["i-1", "a=b"]}
    line = event("e", ROWS, reply, inferenceId="i-1", customAttributes=["a=b"])
    capture = write_files(tmp_path, {"c.jsonl": line}) / "c.jsonl"
    options = ["--ignore", "at", "--ignore", "$.tyop", "--rtol", 0.01, *DIRECT]
    result = run("compare", write_model(tmp_path / "m", script), "--capture", capture, *options)
    assert result.code == 0
    assert result.out.count("Warning") == result.out.count("--ignore $.tyop matched nothing") == 1


def test_nothing_compared_is_no_pass(tmp_path):
    capture = write_files(tmp_path, {"c.jsonl": event("half", ROWS, None) + "[]\n"}) / "c.jsonl"
    result = run("compare", tmp_path, "--capture", capture, "--json")
    skipped = {reason: group["count"] for reason, group in result.json()["skipped"].items()}
    assert (result.code, result.json()["ok"]) == (4, False)
    assert (skipped["damaged"], skipped["one_sided"]) == (1, 1)


def test_one_good_line_among_damaged_ones_is_no_pass(model, tmp_path):
    capture = write_files(tmp_path, {"c.jsonl": GOOD + "{\n" * 99}) / "c.jsonl"
    result = run("compare", model, "--capture", capture, *DIRECT)
    assert result.code == 4
    assert "99 more could not be compared. That is over 1% of all" in result.out


def test_the_largest_difference_works_as_a_tolerance(model, tmp_path):
    moves = {"small": 1e-4, "large": 0.012341, "medium": 1e-3}
    lines = [
        event(name, ROWS, [ANSWER[0], [ANSWER[1][0] + move, *ANSWER[1][1:]]])
        for name, move in moves.items()
    ]
    capture = write_files(tmp_path, {"c.jsonl": "".join(lines)}) / "c.jsonl"

    result = run("compare", model, "--capture", capture, *DIRECT)
    shown = re.search(r"absolute \(--atol\) (\S+): .*, at (.*)", result.out)
    assert (result.code, *shown.groups()) == (6, "1.24e-02", f"$[1][0] in {capture}:2")

    result = run("compare", model, "--capture", capture, "--atol", shown[1], "--json", *DIRECT)
    absolute, relative = result.json()["largest_difference"].values()
    assert (result.code, absolute["event_id"]) == (0, "large")
    assert absolute["size"] == pytest.approx(0.012341, rel=1e-3)
    assert relative["size"] == pytest.approx(0.012341 / abs(ANSWER[1][0] + 0.012341), rel=1e-3)


def test_a_file_that_cannot_be_read_keeps_the_counts_and_is_no_pass(model, tmp_path):
    capture = write_files(tmp_path / "capture", {"a.jsonl": GOOD * 3})
    (capture / "b.jsonl").symlink_to("absent")
    result = run("compare", model, "--capture", capture, *DIRECT)
    assert result.code == 4
    assert "3 of 3 requests got the same reply. An error has left the rest" in result.out
    assert "b.jsonl: No such file" in result.err


def test_a_running_server_gives_the_old_replies(model, tmp_path):
    script = "def predict_fn(data, model): return model(data) + (data.sum() > 99)"
    files = {
        "same.json": json.dumps(ROWS),
        "more/same.csv.gz": gzip.compress(b"1,2,3,4\n5,6,7,8\n"),
        "more/other.json": "[[100, 2, 3, 4]]",
        "broken.json": "[[",
    }
    data = write_files(tmp_path / "in", files)
    with Server(base_with(tmp_path / "old", script), SAGESERVE_ENGINE="direct") as old:
        command = ["compare", model, "--against", f"http://127.0.0.1:{old.ready().port}", *DIRECT]
        result = run(*command, "--input", data / "same.json", data / "more", "--json")
        refused = run(*command, "--input", data / "broken.json", data / "same.json")
    assert (result.code, result.json()["matched"], result.json()["different"]) == (6, 2, 1)
    (example,) = result.json()["differences"]["value"]["examples"]
    assert (example["source"], example["places"]) == (str(data / "more/other.json"), 3)
    assert refused.code == 4
    assert "failed on both sides: 1" in refused.out
    assert "1 more could not be compared. That is over 1%" in refused.out


def bucket(objects, asked):
    """S3, with one key to a page. The first try at a range gets a 503."""

    def answer(request):
        url = urlsplit(request.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if not url.path.startswith("/bucket"):
            return 403, b"<Error><Code>AccessDenied</Code></Error>"
        if "list-type" not in query:
            key, span = unquote(url.path).removeprefix("/bucket/"), request.headers["Range"]
            asked.append((key, span))
            start, end = map(int, span.removeprefix("bytes=").split("-"))
            return (503, b"") if len(asked) == 1 else (206, objects[key][start : end + 1])
        after, prefix = query.get("continuation-token", ""), query.get("prefix", "")
        keys = sorted(key for key in objects if key.startswith(prefix) and key > after)
        page = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size><ETag>e</ETag></Contents>"
            f"<NextContinuationToken>{key}</NextContinuationToken>"
            for key in keys[:1]
        )
        more = f"<IsTruncated>{str(len(keys) > 1).lower()}</IsTruncated>"
        return 200, f"<ListBucketResult>{page}{more}</ListBucketResult>".encode()

    return mock_server(answer)


OBJECTS = {
    "shop-test/a.jsonl": ONE_ROW.encode(),
    "shop/": b"",
    "shop/00/a b.jsonl": GOOD.encode() * 3,
    "shop/01/b.jsonl": GOOD.encode(),
    "shop/01/b.jsonl.gz": gzip.compress(GOOD.encode() * 2),
}


def test_a_capture_is_read_from_s3(model):
    with bucket(OBJECTS, []) as url:
        result = run(
            "compare", model, "--capture", "s3://bucket/shop", *DIRECT, AWS_ENDPOINT_URL=url
        )
    assert (result.code, result.out.splitlines()[-1]) == (0, "6 of 6 requests got the same reply.")


def test_s3_is_read_only_as_far_as_needed_and_its_refusals_explained(monkeypatch):
    asked = []
    monkeypatch.setattr("sageserve.cli.compare.cases._RANGE_BYTES", len(GOOD) + 10)
    with bucket(OBJECTS, asked) as url:
        point_aws_at(url, monkeypatch)
        assert (
            next(read_capture("s3://bucket/shop/", None)).source
            == "s3://bucket/shop/00/a b.jsonl:1"
        )
        assert set(asked) == {("shop/00/a b.jsonl", f"bytes=0-{len(GOOD) + 9}")}
        for prefix, count in [("", 7), ("shop/0", 6), ("shop/01/b.jsonl", 1)]:
            cases = list(read_capture(f"s3://bucket/{prefix}", None))
            assert len([case.sample for case in cases]) == count
        with pytest.raises(InputError, match="no files under s3://bucket/none"):
            next(read_capture("s3://bucket/none", None))
        with pytest.raises(InputError, match=r"list s3://closed/.*AccessDenied.*s3:ListBucket"):
            next(read_capture("s3://closed/shop", None))


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ([], 2, "either one --capture"),
        (["--against", "http://127.0.0.1:1"], 2, "with --input"),
        (["--capture", "absent"], 2, "does not exist"),
        (["--capture", "{file}", "--rtol", "nan"], 2, "finite"),
        (["--capture", "{file}", "--ignore", "$["], 2, "is not JSONPath"),
        (["--against", "127.0.0.1:1", "--input", "{file}"], 2, "must look like http://"),
        (["--against", "http://127.0.0.1:{port}", "--input", "{file}"], 4, "Connection refused"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_load(sample, options, code, words):
    options = [option.format(file=sample, port=free_port()) for option in options]
    result = run("compare", sample.parent, *options)
    assert (result.code, words in result.err) == (code, True)
