import csv
import io
import itertools
import random
import threading

import pytest
from support.framing import MAGIC, recordio, tfrecord

from sageserve.cli.data_files import open_body
from sageserve.cli.feeder import in_order
from sageserve.cli.sample import Response
from sageserve.cli.transform import records
from sageserve.cli.transform.data_processing import DataProcessing, RecordFilter
from sageserve.cli.transform.records import RecordError

LINES = "application/jsonlines"
RECORD = {"id": 7, "a": {"b": [1, 2, 3], "c": "x", "d.[e": 0}, "rows": [{"v": 1}, {"v": 2}]}


def lines(body, delimiter=",", limit=1000):
    return list(records.text_lines(open_body(body), delimiter, limit))


def stream(body):
    return io.BufferedReader(io.BytesIO(body))


def batch_of(*bodies):
    return next(records.batches(enumerate(bodies, 1), 1000, single=False))


@pytest.mark.parametrize("seed", range(30))
def test_any_table_comes_back_row_by_row_in_full_batches(seed):
    draw = random.Random(seed)
    rows = [
        ["r" + "".join(draw.choices('ab," \n\té\u2028', k=draw.randrange(6))) for _ in range(3)]
        for _ in range(40)
    ]
    text, starts = "", []
    for row in rows:
        starts.append(text.count("\n") + 1)
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(row)
        text += line.getvalue()
    text = text.removesuffix(draw.choice(["", "\n"])).replace(
        "\n", draw.choice(["\n", "\r\n", "\r"])
    )
    found = lines(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert [number for number, _ in found] == starts
    assert [next(csv.reader([record.decode()])) for _, record in found] == rows

    made = list(records.batches(found, 100, single=False))
    assert [pair for b in made for pair in zip(b.numbers, b.records, strict=True)] == found
    assert all(len(b"".join(b.records)) == b.size <= 100 for b in made)
    assert all(a.size + len(b.records[0]) > 100 for a, b in itertools.pairwise(made))


@pytest.mark.parametrize(
    ("delimiter", "kept", "padding"),
    [
        (",", b"1,2,3\n", b",,\n,,"),
        (",", b"1,2,3\n", b',,\r\n\r\n"","",""\r\n , , \n\n'),
        (",", b"1;2;3\n", b";;\n"),
        ("\t", b"1\t2\n,\n", b"\t\n\t\n"),
        (",", b",,\n,,\n1,2,3\n,,\n\n, ,\n,,4\n", b",,\n"),
        (",", b'a\n","\n', b""),
        (",", b'a\n""\n', b""),
    ],
    ids=range(7),
)
def test_only_the_empty_rows_at_the_end_are_dropped(delimiter, kept, padding):
    dropped = []
    rows = records.without_padding(lines(kept + padding, delimiter), delimiter, dropped.append)
    assert list(rows) == list(enumerate(kept.splitlines(keepends=True), 1))
    assert dropped == [len(list(filter(None, padding.splitlines())))]


def test_a_reply_of_empty_cells_is_still_an_answer():
    reply = Response(200, "text/csv", b"1,2\n,\n")
    given = batch_of(b"a\n", b"b\n")
    assert (
        DataProcessing(joins=True).result(given, "text/csv", reply, "text/csv") == b"a,1,2\nb,,\n"
    )


@pytest.mark.parametrize("seed", range(10))
def test_any_text_is_filtered_and_joined_or_refused_by_its_line(seed):
    draw, processing = random.Random(seed), DataProcessing(RecordFilter("$[0:]", "--f"), joins=True)
    for _ in range(300):
        body = bytes(draw.choices(b'1a,,;\t""\n\r \0\xe9', k=draw.randrange(1, 14)))
        try:
            rows = records.without_padding(lines(b"1" + body), ",", lambda _: None)
            rows = records.refusing_blanks(rows)
            for batch in records.batches(rows, 1000, single=False):
                processing.request(batch, "text/csv")
                reply = Response(200, "text/csv", b"ok\n" * len(batch.records))
                joined = processing.result(batch, "text/csv", reply, "text/csv")
                assert joined.count(b",ok\n") == len(batch.records)
        except RecordError as error:
            assert error.first >= 1
        except UnicodeError:  # A zero in the first bytes made it look like UTF-16.
            assert b"\0" in body


def test_only_a_quote_that_opens_a_cell_joins_lines():
    assert lines(b'5" pipe,1\n6" pipe,\xe9') == [(1, b'5" pipe,1\n'), (2, b'6" pipe,\xe9\n')]
    assert lines(b'"a\n"b\n', delimiter=None) == [(1, b'"a\n'), (2, b'"b\n')]
    assert lines(b"\t\n \n1\t2", "\t") == [(1, b"\t\n"), (2, b"\n"), (3, b"1\t2\n")]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'1\n"open\n2\n', "a quote is not closed"),
        (b'1\n"open\n' + b"2\n" * 999 + b'"\n', "a quote is not closed within"),
        (b'1\n"stray\n"quoted",2\n', "cannot be split"),
        (b"1\n" + b"2" * 1000, "over the payload limit"),
        (b"1\n" + b" " * 5000 + b"2", "over the payload limit"),
        (b"1\n" + "é".encode() * 600, "over the payload limit"),
    ],
    ids=range(6),
)
def test_a_line_that_is_no_record_is_refused_by_number(body, words):
    with pytest.raises(RecordError, match=words) as caught:
        lines(body)
    assert caught.value.first == 2


@pytest.mark.parametrize(
    ("read", "frame"), [(records.tfrecords, tfrecord), (records.recordio, recordio)]
)
def test_binary_records_lose_their_frames_only_when_sent_singly(read, frame):
    data = [b"abcde", b"", b"\n\xff\0\0"]
    body = b"".join(map(frame, data))
    assert list(read(stream(body), 99, bare=True)) == list(enumerate(data, 1))
    assert [record for _, record in read(stream(body), 99, bare=False)] == list(map(frame, data))
    for wrong, words in [(body[:-1], "ends inside"), (frame(bytes(99)), "payload limit")]:
        with pytest.raises(RecordError, match=words):
            list(read(stream(wrong), 99, bare=True))
    with pytest.raises(RecordError, match="--split-type"):
        list(read(stream(b"1,2,3,4\n" * 9), 99, bare=True))


def test_the_parts_of_a_recordio_record_stay_together():
    body = recordio(b"aaaa", 1) + recordio(b"bbbb", 2) + recordio(b"c", 3)
    whole = MAGIC.join([b"aaaa", b"bbbb", b"c"])
    assert list(records.recordio(stream(body), 99, bare=True)) == [(1, whole)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("$.id", 7),
        ("$.a.b[-1]", 3),
        ("$.a.b[1:]", [2, 3]),
        ("$.a.b[:1]", [1]),
        ("$.a.b[:-1]", [1, 2]),
        ("$.a.b[1:3]", [2, 3]),
        ("$.a.b[1:-1]", [2]),
        ("$.a.b[2,0:]", [3, 1, 2, 3]),
        ("$.a.['c','d.[e']", {"c": "x", "d.[e": 0}),
        ("$.rows[*].v", [1, 2]),
        ("$.rows[0].*", [1]),
    ],
)
def test_a_filter_selects_as_the_service_does(path, value):
    assert RecordFilter(path, "--f").select(RECORD) == value


@pytest.mark.parametrize(
    "path", ["$.ID", "$['id','x']", "$.a.b[3]", "$.a.b[0,3:]", "$.a.b[1:4]", "$.a.b[-4:]", "$.id.x"]
)
def test_a_filter_never_passes_over_what_is_missing(path):
    with pytest.raises(ValueError, match="asks for more than is there"):
        RecordFilter(path, "--f").select(RECORD)


@pytest.mark.parametrize(
    "path", ["id", "$[", "$..id", "$..['id']", "$[::2]", "$[?@.a]", "$.a | $.b"]
)
def test_a_path_beyond_the_services_subset_is_refused(path):
    with pytest.raises(ValueError, match=r"must start with \$|as SageMaker does"):
        RecordFilter(path, "--f")


def test_a_range_selects_the_columns_that_a_python_slice_does():
    row = [f"c{number}" for number in range(15)]
    assert len(RecordFilter("$[:14]", "--f").cells(row)) == 14
    bounds = [None, *range(-15, 16)]
    for start, stop in itertools.product(bounds, bounds):
        path = f"$[{start}:{stop}]".replace("None", "")
        if row[start:stop]:
            assert RecordFilter(path, "--f").cells(row) == row[start:stop]
        else:
            with pytest.raises(ValueError, match=r"selects nothing|more than is there"):
                RecordFilter(path, "--f").cells(row)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("$[0:2,246:]", "a range inside a list"),
        ("$['account_id','SageMakerOutput']", "it holds '_'"),
        ("$." + "a" * 62, "longer than 63"),
        ("$[:14]", None),
        ("$[0,-1]", None),
        ("$['id', 'SageMakerOutput']", None),
    ],
)
def test_a_path_that_the_service_has_refused_gets_a_warning(path, words):
    warnings = RecordFilter(path, "--f").warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_json_that_is_no_object_goes_beside_its_result_as_it_was_written():
    given = batch_of(b"[1e400, 0.10, 12345678901234567890123, NaN]\n", '"{é"\n'.encode())
    joined = DataProcessing(joins=True).result(given, LINES, Response(200, LINES, b"1\n[2]"), LINES)
    assert joined.decode().splitlines() == [
        '{"SageMakerInput":[1e400,0.10,12345678901234567890123,NaN],"SageMakerOutput":1}',
        '{"SageMakerInput":"{é","SageMakerOutput":[2]}',
    ]


@pytest.mark.parametrize(
    ("record", "answer", "words"),
    [
        (b'{"SageMakerOutput": 1}', b"1", "would overwrite"),
        (b"{'a': 1}", b"1", "The record is not JSON"),
        (b'"\xe9"', b"1", "not JSON in UTF-8"),
        (b"[" * 900 + b"]" * 90, b"1", "The record is not JSON"),
        (b"1", b"oops", "Its reply is not JSON"),
    ],
    ids=range(5),
)
def test_a_record_that_cannot_be_joined_is_named(record, answer, words):
    reply = Response(200, LINES, b"1\n" + answer)
    with pytest.raises(RecordError, match=words) as caught:
        DataProcessing(joins=True).result(batch_of(b"1", record), LINES, reply, LINES)
    assert (caught.value.first, caught.value.last) == (2, 2)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("id;1,5;2,25;-3", "semicolons"),
        ('"a;b";1.200,5', "semicolons"),
        ("1.5;2", "semicolons"),
        ("id\t1.5", "tabs"),
        ("id,3;4;5,0.2", None),
        ('7,"3;4;5",2', None),
        ('7,"two\nlines",2', None),
        ('7,"3;4\n5\t6",2', None),
        ("one; two", None),
        ("a\tb,1", None),
        ("1,5", None),
    ],
)
def test_a_row_is_cut_at_commas_only_if_they_separate_its_cells(row, words):
    given = batch_of(f"{row}\n".encode())
    assert DataProcessing().request(given, "text/csv") == given.records[0]
    for processing in (DataProcessing(joins=True), DataProcessing(RecordFilter("$[0:]", "--f"))):
        if words:
            with pytest.raises(RecordError, match=f"separated by {words}"):
                processing.request(given, "text/csv")
        else:
            sent = processing.request(given, "text/csv").decode()
            assert list(csv.reader([sent])) == list(csv.reader([row]))


def test_an_output_filter_needs_no_join():
    processing = DataProcessing(output_filter=RecordFilter("$[-1]", "--f"))
    reply = Response(200, "text/csv", b'1,"a,b"\r\n2,c\r\n3,d')
    assert processing.result(batch_of(b"x"), "image/png", reply, "text/csv") == b'"a,b"\nc\nd\n'


@pytest.mark.parametrize(("size", "most"), [(10, 5), (0, 32)])
def test_reading_ahead_is_bounded_and_goes_on_past_a_slow_item(size, most):
    taken, last_began = [], threading.Event()

    def items():
        for number in range(200):
            taken.append(number)
            yield number

    def work(number):
        if number == most - 1:
            last_began.set()
        return number or last_began.wait(60)

    results = []
    for number, result in in_order(work, items(), 2, lambda _: size, budget=50):
        assert len(taken) - number <= most
        results.append(result)
    assert results == [True, *range(1, 200)]
