import gzip
import io
import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from support.capture import CSV, JSON, NPY, event, npy

from sageserve.cli.check.rounding import differ_only_by_rounding
from sageserve.cli.compare.cases import REASONS, Case, Skipped, read_lines
from sageserve.cli.compare.differences import AllIgnored, Comparer, IgnoredFields
from sageserve.cli.compare.hints import hint_for
from sageserve.cli.compare.tally import Tally
from sageserve.cli.data_files import InputError
from sageserve.cli.sample import Response, Sample

LINES = "application/jsonlines"
GOOD = event("e", [1], [2])


def reply(body, media_type=JSON, status=200):
    return Response(status, media_type, body.encode() if isinstance(body, str) else body)


def compare(old, new, media_type=JSON, ignore=()):
    comparer = Comparer(1e-5, 1e-6, IgnoredFields(ignore))
    return comparer.compare(reply(old, media_type), reply(new, media_type)).difference


def read(body):
    return list(read_lines("f", io.BufferedReader(io.BytesIO(body)), None))


@pytest.mark.parametrize(
    ("media_type", "old", "new"),
    [
        (JSON, '{"a": [1, 2.0], "b": "\\u00e9"}', '{"b":"é","a":[1.0,2.00001]}'),
        (JSON, "[NaN, Infinity, 0.0]", "[NaN,Infinity,-1e-7]"),
        ("application/x+json", "\ufeff[1]", "[ 1 ]"),
        (LINES, '{"a": 1}\r\n\r\n[2]', '{"a":1.0}\n[2]\n'),
        (CSV, '1.000000000000000000e+00, "a",nan\r\n', "1,a,NaN"),
        (
            NPY,
            npy([[1, 2], [3, np.nan]], ">f4"),
            npy(np.asfortranarray([[1, 2], [3, np.nan]], "f4")),
        ),
        (NPY, npy(["a"], "U1"), npy(["a"], "U9")),
        (NPY, npy(1 + 1j), npy(1 + 1.000001j)),
    ],
)
def test_the_same_values_match_however_they_are_written(media_type, old, new):
    assert compare(old, new, media_type) is None


@pytest.mark.parametrize(
    ("media_type", "old", "new", "kind", "place"),
    [
        (JSON, '{"id": 10000001}', '{"id": 10000002}', "value", "$.id"),
        (JSON, "[1.0, 1.0, 1.0]", "[1.1, 9.0, 1.2]", "value", "$[1]"),
        (JSON, "[Infinity]", "[1e308]", "value", "$[0]"),
        (JSON, "[1.0]", "[NaN]", "value", "$[0]"),
        (JSON, f"[{10**400}]", "[1.0]", "value", "$[0]"),
        (JSON, "[1]", "[true]", "type", "$[0]"),
        (JSON, '[5, {"a b": "1"}]', '[6, {"a b": 1}]', "type", "$[1]['a b']"),
        (JSON, '{"a": null}', "{}", "shape", "$.a"),
        (JSON, "[1]", "[[1]]", "shape", "$[0]"),
        (JSON, "[1]", "[1", "type", "body"),
        (JSON, "cat", "car", "value", "byte 2"),
        (JSON, "[" * 5000 + "1", "[" * 5000 + "2", "value", "byte 5000"),
        (LINES, '1\n{"a": 1}', '1\n{"a": 2}', "value", "line 2, $.a"),
        (LINES, "1\n2", "1", "shape", "body"),
        (CSV, '1,"a\nb"\n2,c', '1,"a\nb"\n2,d', "value", "row 2, column 2"),
        (CSV, "007", "7", "type", "row 1, column 1"),
        (CSV, "1,2", "1,2,3", "shape", "row 1"),
        (NPY, npy([1], "f4"), npy([1], "f8"), "type", "dtype"),
        (NPY, npy(np.zeros((0, 2))), npy(np.zeros((0, 3))), "shape", "shape"),
        (NPY, npy([[10**9]]), npy([[10**9 + 1]]), "value", "$[0][0]"),
        (NPY, npy([(1,)], [("a", "i4")]), npy([(2,)], [("a", "i4")]), "value", "$.a[0]"),
        (NPY, npy([1]), npy([1]) + npy([2]), "type", "body"),
        ("text/plain", "1.0", "1.00", "value", "byte 3"),
    ],
    ids=range(23),
)
def test_a_difference_has_a_kind_and_a_place(media_type, old, new, kind, place):
    found = compare(old, new, media_type)
    assert (found.kind, found.place) == (kind, place)


@pytest.mark.parametrize("seed", range(20))
def test_the_tolerance_is_that_of_torch(seed):
    draw = random.Random(seed)
    old = [draw.uniform(-1, 1) * 10 ** draw.randint(-7, 5) for _ in range(50)]
    new = [value * (1 + draw.gauss(0, 1e-5)) + draw.gauss(0, 1e-6) for value in old]
    tensors = (torch.tensor(side, dtype=torch.float64) for side in (new, old))
    apart = int((~torch.isclose(*tensors, rtol=1e-5, atol=1e-6)).sum())
    writers = {JSON: json.dumps, CSV: lambda row: ",".join(map(repr, row)), NPY: npy}
    for media_type, write in writers.items():
        assert compare(write(old), write(new), media_type).places == apart


@pytest.mark.parametrize("seed", range(10))
def test_the_largest_gaps_are_found_within_the_tolerance_too(seed):
    old = np.random.default_rng(seed).normal(size=(5, 7))
    new = old + np.random.default_rng(seed + 99).normal(0, 1e-4, old.shape)
    comparison = Comparer(0, 1, IgnoredFields([])).compare(
        reply(npy(old), NPY), reply(npy(new), NPY)
    )
    assert comparison.difference is None
    for measure, sizes in {"absolute": abs(new - old), "relative": abs((new - old) / old)}.items():
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        gap = comparison.gaps[measure]
        assert (gap.size, gap.place) == (sizes.max(), f"$[{row}][{column}]")


@pytest.mark.parametrize(
    ("old", "new", "is_rounding"),
    [
        ("score: 0.123456", "score: 0.123457", True),
        ('{"text": "p=1.00001"}', '{"text": "p=1.00002"}', True),
        ("[100000]", "[100001]", True),
        ("[1.0]", "[1.001]", False),
        ("[1.0]", "[1.0,1.0]", False),
        ('{"a": 1, "b": 1}', '{"b": 1, "a": 1}', False),
        (npy([1, np.nan], "f4"), npy([1.00001, np.nan], "f8"), True),
        (npy([100000]), npy([100001]), True),
        (npy([1.0]), npy([[1.0]]), False),
        (npy([True]), npy([False]), False),
        (npy(["1.0"]), npy(["1.00"]), False),
        (npy([None]), npy([None, None]), False),
    ],
    ids=range(12),
)
def test_rounding_is_recognised_in_a_body_of_any_type(old, new, is_rounding):
    replies = (reply(body, "text/plain") for body in (old, new))
    assert differ_only_by_rounding(*replies) == is_rounding


def test_rounding_in_a_large_array_is_judged_without_an_object_for_each_number():
    old, new = (reply(npy(np.full(10**6, value), "f4"), NPY) for value in (1, 1.00001))
    tracemalloc.start()
    try:
        assert differ_only_by_rounding(old, new)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(old.body)  # Two lists of floats would take 16 times the body.


def test_a_gap_counts_only_where_a_tolerance_could_cover_it():
    old = f'{{"a": [0.0, 10, NaN, 1.0, {10**400}, 8.0], "at": 1.0}}'
    new = '{"a": [0.5, 13, 1.0, Infinity, 1, 9.0], "at": 99.0}'
    gaps = Comparer(0, 0, IgnoredFields(["at"])).compare(reply(old), reply(new)).gaps
    found = {measure: (gap.size, gap.place) for measure, gap in gaps.items()}
    assert found == {"absolute": (3, "$.a[1]"), "relative": (0.125, "$.a[5]")}


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize(("matched", "skipped"), [(1, 99), (98, 1), (99, 1), (197, 2), (198, 2)])
def test_a_pass_allows_one_request_in_a_hundred_not_to_be_compared(reason, matched, skipped):
    tally = Tally(examples=0)
    for _ in range(matched):
        tally.add_match()
    for _ in range(skipped):
        tally.add_skipped(Skipped("f:1", reason, ""))
    passes = matched in (99, 198) and reason != "cut_short"
    assert (tally.exit_code, tally.as_json()["ok"]) == (0 if passes else 4, passes)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_batch_transform_jobs_capture_is_named_for_what_it_is(indent):
    manifest = json.dumps([{"prefix": "s3://bucket/data/"}, "a.csv"], indent=indent)
    with pytest.raises(InputError, match=r"f is a manifest.*sageserve transform"):
        read(manifest.encode())


def test_whole_numbers_get_only_the_absolute_tolerance():
    comparer = Comparer(0.5, 1, IgnoredFields([]))
    old, new = (reply(npy(pixels, "u1"), NPY) for pixels in ([0, 200, 200], [1, 199, 202]))
    found = comparer.compare(old, new).difference
    assert (found.place, found.places) == ("$[2]", 1)


@pytest.mark.parametrize("length", [0, 35, 70, 500])
def test_long_texts_are_shown_where_they_part(length):
    found = compare(*(json.dumps(f"{'a' * length} {pet} {'z' * 99}") for pet in ("cat", "dog")))
    assert (" cat " in found.old, " dog " in found.new) == (True, True)


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    trap = npy([Trap()])
    assert compare(trap, npy([None]), NPY).place.startswith("byte")
    assert compare(npy([1]), trap, NPY).kind == "type"
    assert compare(pickle.dumps(Trap()), trap, NPY).place == "byte 0"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("media_type", "old", "new", "field"),
    [
        (JSON, '[{"x": {"at": 1}, "y": 1}]', '[{"x": {}, "y": 1}]', "at"),
        (JSON, '{"it\'s \\"é\\"": 1, "y": 1}', '{"y": 1}', 'it\'s "é"'),
        (JSON, '{"x": [1, 2], "y": 1}', '{"x": [1, 3], "y": 1}', "$.x[-1]"),
        (LINES, '{"at": 1, "y": 1}\n"{"', '{"at": 2, "y": 1}\n"{"', "$.at"),
        (CSV, "1,5\n2,6", "1,7\n2,8", "$[1]"),
        (CSV, "y,at\n1,5", "y,at\n1,6", "at"),
    ],
)
def test_an_ignored_field_hides_only_itself(media_type, old, new, field):
    assert compare(old, new, media_type) is not None
    assert compare(old, new, media_type, [field]) is None
    other = new.replace('"y": 1', '"y": 9') if media_type != CSV else new.replace("1,", "9,")
    assert compare(old, other, media_type, [field]).places == 1


def test_ignoring_every_value_is_no_match():
    with pytest.raises(AllIgnored):
        compare('{"y": [1]}', '{"y": [2]}', ignore=["y"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("null", "no captureData"),
        ('{"captureData": []}', "no captureData"),
        ("[" * 9999, "not JSON"),
        (GOOD.replace('"JSON"', '"BASE64"'), "cannot be decoded"),
        (GOOD.replace('"JSON"', '"ZIP"'), "the encoding ZIP"),
        (GOOD.replace('"[1]"', "[1]"), "no text in data"),
        (event("e", [1], [2], sent="a\r\nb: c"), "a header can hold"),
        (event("e", [1], [2], customAttributes=[{}]), "a header can hold"),
        (" " * 30_000 + GOOD, "MiB long"),
    ],
    ids=range(9),
)
def test_a_damaged_line_costs_only_itself(line, words, monkeypatch):
    monkeypatch.setattr("sageserve.cli.compare.cases.MAX_LINE", 10_000)
    before, damaged, after = read(f"{GOOD}{line.rstrip()}\n{GOOD}".encode())
    assert (before.source, damaged.source, after.source) == ("f:1", "f:2", "f:3")
    assert (damaged.reason, words in damaged.detail) == ("damaged", True)
    assert (after.sample.body, after.recorded.body) == (b"[1]", b"[2]")


@pytest.mark.parametrize(
    "content",
    [GOOD.strip() * 3, f"[{','.join([GOOD.strip()] * 3)}]", "\0" * 4096],
    ids=["lost line ends", "one array", "zeroed"],
)
def test_a_line_that_may_stand_for_many_events_rules_out_a_pass(content):
    assert [each.reason for each in read(content.encode())] == ["cut_short"]


def test_a_line_that_is_not_utf_8_is_not_replayed_as_another_request():
    body = event("e", "cafe", "x").encode().replace(b"cafe", b"caf\xe9")
    assert read(body)[0].sample.body == b"caf\xe9"


def test_an_archive_that_is_cut_short_gives_what_it_has():
    *cases, end = read(gzip.compress(GOOD.encode() * 100)[:-8])
    assert len(cases) == 100
    assert all(isinstance(case, Case) for case in cases)
    assert (end.source, end.reason) == ("f:101", "cut_short")


@pytest.mark.parametrize(
    ("sent", "old", "new", "hooks", "words"),
    [
        (CSV, reply("1\n2\n", CSV), reply("1,2\n", CSV), [], "one CSV row"),
        (CSV, reply(npy([1]), NPY), reply(npy([[1]]), NPY), ["model_fn"], "one CSV row"),
        (CSV, reply("[1]"), reply("[[1]]"), ["predict_fn"], None),
        (CSV, reply("[1]"), reply("[[1, 2]]"), [], None),
        (JSON, reply("[1]"), reply("[[1]]"), [], None),
        (JSON, reply("Traceback", status=500), reply("", status=400), [], "fitting status"),
        (JSON, reply("", status=413), reply("1"), [], "TS_MAX_REQUEST_SIZE"),
        (JSON, reply("1"), reply("", status=406), [], "--accept"),
        (JSON, reply("1"), reply("", status=500), None, "TS_DECODE_INPUT_REQUEST"),
        (JSON, reply("1"), reply("", status=500), [], None),
        (JSON, reply("1"), reply("1", CSV), ["output_fn"], "through the context"),
        (JSON, reply("a,b\n", CSV), reply('"a,b"\n', CSV), [], "quote text"),
        (JSON, reply("[1, 2]", "text/plain"), reply("[1,2]", "text/plain"), [], "json.dumps"),
        (JSON, reply("1.0"), reply("1.0001"), [], "SAGESERVE_CHANNELS_LAST"),
        (JSON, reply("1.0"), reply("1.1"), [], None),
        (JSON, reply("100000"), reply("100001"), [], None),
        (
            JSON,
            reply(npy({"y": torch.ones(1)}), NPY),
            reply(npy({"y": 1}), NPY),
            [],
            "numpy arrays",
        ),
        (NPY, reply(npy([1], "f8"), NPY), reply(npy([1], "f4"), NPY), [], "SAGESERVE_INPUT_DTYPE"),
        ("multipart/form-data; boundary=x", reply("1"), reply("2"), ["input_fn"], "whole body"),
    ],
)
def test_a_hint_comes_only_where_the_move_explains_it(sent, old, new, hooks, words):
    found = Comparer(1e-5, 1e-6, IgnoredFields([])).compare(old, new).difference
    hint = hint_for(found, Sample(b"1,2\n", {"Content-Type": sent}), old, new, hooks)
    assert words in hint if words else hint is None
