import random

import pytest
import torch
from support.defaults import CSV, bound, for_model, for_script, random_array

from sageserve.backends.codecs.csv_reader import read_csv
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest


@pytest.mark.parametrize(
    "body",
    [
        "1.5,2\n-3,4000.25",
        "\ufeff1.5,2\r\n-3,4000.25\r\n",
        "1.5,2\r-3,4000.25",
        "\n1.5,2\n\n  \n-3,4000.25\n,\n,\n",
        '"1.5" , "2"\n"-3","4,000.25"',
        " 1.5 ,\t2\t\n-3,\xa04000.25",
        "a,b\n1.5,2\n-3,4000.25",
        'Sales report,\n,\n"a, in kg","b\nnet"\n1.5,2\n-3,4000.25',
        "a,b,\n1.5,2,\n-3,4000.25,",
        ",a,,b\n,1.5,,2\n,-3,,4000.25",
        "# a,b\n1.5,2 # first\n-3,4000.25#second",
        "a\tb\n1.5\t2\n-3\t4000.25",
        "1,5\t2\n-3\t4000,25",
        "sep=;\na;b\n1,5;2\n\N{MINUS SIGN}3;4.000,25",
        "1.5;2\n-3;4000.25",
        "# a b\n1.500000000000000000e+00 2.0e+00\n-3.0e+00 4.00025e+03\n",
        "a b\n 1.5  2\n-3 4000.25",
        "Sales 2024\n1st,second\n1.5,2\n#note\n#\n-3,4000.25",
        "1.5,2\n  #foo; bar\n-3,4000.25",
        "#a,b\n1.5,2\n# 7;8\n-3,4000.25",
        "x,X\n1.5,2\n-3,4000.25",
        "a (net, kg);b (net, kg)\n1,5;2\n-3;4000,25",
        '"a, kg","b, kg"\n1.5,2\n-3,4000.25',
        "The north and the south and the rest\na b\n1.5 2\n-3 4000.25",
        '"1,5",2\n-3,"4 000,25"',
        "a\tb\r\n1.5\t2\r\n-3\t4000.25".encode("utf-16"),
    ],
)
def test_every_way_to_save_a_table_gives_the_same_one(body):
    assert for_model(body, CSV).tolist() == [[1.5, 2], [-3, 4000.25]]


def test_declared_charset():
    body = "Größe\n1".encode("cp1252")
    assert for_model(body, "text/csv; charset=Windows-1252").tolist() == [[1]]
    with pytest.raises(BadRequest, match="charset=windows-1252"):
        for_model(body, CSV)


@pytest.mark.parametrize(
    ("body", "script_shape", "model_shape"),
    [("1,2,3", (3,), (1, 3)), ("1\n2\n3", (3,), (3, 1)), ("1", (), (1, 1))],
)
def test_one_row_or_column(body, script_shape, model_shape):
    tensor = for_script(body, CSV)
    assert (tensor.shape, tensor.dtype) == (script_shape, torch.float32)
    assert for_model(body, CSV).shape == model_shape


@pytest.mark.parametrize("cell", ["", " ", '""', "NA", "null", "?", "#N/A"])
def test_missing_value(cell):
    body = f"a,b\n1,2\n3,{cell}"
    assert for_script(body, CSV).isnan().tolist() == [[False, False], [False, True]]
    with pytest.raises(BadRequest, match=r"row 3, column 2.*missing value"):
        for_model(body, CSV)


@pytest.mark.parametrize("body", ["NA,?\n1,2", "#N/A,1\n1,2", ",\n1,2", "1,2\n,", "nan,nan\n1,2"])
def test_a_row_of_missing_values_is_still_a_row(body):
    assert for_script(body, CSV).shape == (2, 2)


def test_booleans_and_semicolon_decimals():
    assert for_model("TRUE,false\n1,2", CSV).tolist() == [[1, 0], [1, 2]]
    assert for_model("1,234;2", CSV).tolist() == [[1.234, 2]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a,b\n1,2\n\n3", "row 4 is 1 wide, but row 2 is 2 wide"),
        ("1;2\n3", "row 2 is 1 wide"),
        ("1,2\n3;4", "row 2 is 2 wide"),
        ("1 2\n3", "row 1, column 1: '1 2' is not a number"),
        ("cat,1\n2,3", "row 1, column 1: 'cat' is not a number"),
        ("1,2\na,b\n3,4", "row 2, column 1"),
        ("a,b", "row 1, column 1"),
        ("1,2\n,\n3,4", "row 2, column 1: the empty cell"),
        ("Title,,\n1,2,", "row 2, column 3: the empty cell"),
        ("1,2\n#DIV/0!,3", "row 2, column 1: '#DIV/0!'"),
        ("a;b;c\n1,5;2;3\n#NV;5;6\n7;8;9", "row 3, column 1: '#NV'"),
        ("#NV;#NV\n1;2", "row 1, column 1: '#NV'"),
        ("1\n#NV\n3", "row 2, column 1: '#NV'"),
        ("1,2\n#3,4", "row 2, column 1: '#3'"),
        ("1;2\n#NV;\n3;4", "row 2, column 1: '#NV'"),
        ("x,y\ne1,\n3,4", "row 2, column 1: 'e1'"),
        ("3,4#DIV/0!", "is not a number"),
        pytest.param("1,2\n" + "1#a" * 40_000 + ",1", "row 2", id="many-marks"),
        ("1,2#3", "'2#3' is not a number"),
        ("100 200 300", "could be one number or 3"),
        ("1O\n2\n3", "row 1, column 1: '1O'"),
        ("x 2\n3 4", "row 1, column 1: 'x'"),
        ("1_0,2", "not a number"),
        ('"1,234",2', "could mean 1234 or 1.234"),
        ("1,234\t2", "could mean 1234 or 1.234"),
        ("1.234;2", "could mean 1234 or 1.234"),
        ("1,5;2.5", "another decimal mark"),
        ('1,"2\n3,4', "row 1 .* quotes"),
        ("# nothing", "only comments"),
        ("a\n" * 101 + "1", "row 1, column 1"),
    ],
)
def test_bad_or_ambiguous_csv_names_the_place(body, message):
    with pytest.raises(BadRequest, match=message):
        for_model(body, CSV)


@pytest.mark.parametrize("read", [for_model, for_script])
@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize("above", ["", "a,b,c\n", "# A comment\n"])
@pytest.mark.parametrize(
    ("line", "doubt"),
    [
        ("error,error,error", "'error' is in it more than once"),
        ('"error",timeout,error', "'error' is in it more than once"),
        ("tensor(1.),tensor(2.),np.float64(3.0)", "numbers as Python prints them"),
        ("1O,2O,3O", "all its cells start with a digit"),
        ("-1.5kg,+2kg,.5kg", "all its cells start with a digit"),
    ],
)
def test_a_line_that_may_be_a_damaged_record_is_no_header(read, delimiter, above, line, doubt):
    body = f"{above}{line}\n1.5,2,3\n4,5,6".replace(",", delimiter)
    with pytest.raises(BadRequest, match=f"row {2 if above else 1} .*{doubt}.*remove it, or give"):
        read(body, CSV)


@pytest.mark.parametrize("body", ["error,error,error\n1,,3", "1O,,2O\n1,2,3", "e,e\n1,2,3"])
def test_empty_or_lost_cells_do_not_turn_a_damaged_record_into_a_title(body):
    with pytest.raises(BadRequest, match="row 1 could be a header or a damaged record"):
        for_script(body, CSV)


def test_declared_columns_may_all_start_with_a_digit():
    assert for_model("2nd,1st\n2,1", CSV, csv_columns=("1st", "2nd")).tolist() == [[1, 2]]


def test_spaces_are_read_in_the_one_way_that_fits():
    assert for_model("100 200 300\n1 2 3", CSV).tolist() == [[100, 200, 300], [1, 2, 3]]
    assert for_model("x1\n100 200\n3", CSV).tolist() == [[100200], [3]]
    assert for_model("#note\n1 000\n2 500", CSV).tolist() == [[1000], [2500]]


def test_a_script_gets_no_padding_column():
    assert for_script("a,b,\n1,2,\n3,4,", CSV).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("read", [for_model, for_script])
def test_a_table_with_one_corrupt_cell_is_refused_or_keeps_every_row(read):
    rng, outcomes = random.Random(0), set()
    junk = [
        "",
        "x",
        "1O",
        "#NV",
        "#",
        "#1",
        "#x",
        '"',
        '"x',
        "1;",
        ",",
        "\t",
        "1 x",
        "1#x",
        "é",
        "-",
    ]
    for _ in range(4000):
        delimiter, width, height = rng.choice(",;\t "), rng.randint(2, 4), rng.randint(1, 4)
        gaps = [""] if read is for_script and delimiter in ",;" else []
        pool = ["7", "-2.5", "1e+03", "250", "true", *gaps]
        rows = [[rng.choice(pool) for _ in range(width)] for _ in range(height)]
        cell = "".join(rng.choices(junk, k=rng.randint(1, 2)))
        rows[rng.randrange(height)][rng.randrange(width)] = cell
        lines = [delimiter.join(row) for row in rows]
        if any(f"{line.strip()} ".startswith("# ") or not line.strip() for line in lines):
            continue
        heading = [delimiter.join("abcd"[:width])] * rng.randint(0, 1)
        body = "\n".join(heading + lines)
        try:
            table = read_csv(body, Settings(), allow_missing=read is for_script)
        except BadRequest:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert len(table) == height, body
    assert outcomes == {"read", "refused"}


def test_long_ids_stay_exact():
    ids = bound(torch.nn.Embedding(1, 1)).read(f"{2**62 + 1},2.0", CSV)
    assert ids.tolist() == [[2**62 + 1, 2]]


@pytest.mark.parametrize("body", ["a,b\n1,2", "1,2\n\n3,4", "# a,b\n1,2"])
def test_batch_transform_never_skips_a_row(body):
    with pytest.raises(BadRequest, match="shift the joined output"):
        for_model(body, CSV, batch_transform=True)


def test_any_table_in_any_dialect_arrives_exactly():
    rng = random.Random(0)
    for _ in range(300):
        rows = random_array(rng, 2).tolist()
        delimiter = rng.choice(",;\t") if len(rows[0]) > 1 else ","
        mark = "." if delimiter == "," else rng.choice(".,")
        cell = rng.choice(("{}", '"{}"', " {} ", ' "{}" '))
        lines = [delimiter.join(cell.format(x).replace(".", mark) for x in row) for row in rows]
        names = [f"x{index}" for index in range(len(rows[0]))]
        heading = ["A title", "", delimiter.join(names)][rng.randint(0, 3) :]
        text = rng.choice(("\n", "\r\n", "\r", "\n\n")).join(heading + lines)
        body = text.encode(rng.choice(("utf-8", "utf-8-sig", "utf-16")))
        assert for_model(body, CSV).tolist() == rows, text


def test_bare_delimiters_are_a_spacer_below_a_title_and_a_record_below_a_header():
    assert for_model("Report,\n,\n1,2\n3,4", CSV).tolist() == [[1, 2], [3, 4]]
    assert for_script("Report,\n,\na,b\n1,2", CSV).tolist() == [1, 2]
    with pytest.raises(BadRequest, match="'Report' is not a number"):  # It takes missing values.
        for_script("Report,\n,\n1,2\n3,4", CSV)
    assert for_script("a,b\n,\n3,4", CSV).isnan().tolist() == [[True, True], [False, False]]


def test_quoted_numbers_are_read_alike_with_and_without_a_comment():
    """Only the body without one takes the fast path."""
    chance, pieces = random.Random(0), ['"', '"1"', '"2.5"', "1", ".", ",", ",", "\n", " ", '""']

    def read(text):
        try:
            return read_csv(text, Settings(), allow_missing=False).tolist()
        except BadRequest:
            return None

    bodies = ['"1",' + "".join(chance.choices(pieces, k=chance.randint(1, 5))) for _ in range(3000)]
    results = {body: read(body) for body in bodies}
    assert sum(map(bool, results.values())) > 50
    assert results == {body: read(f"# A comment\n{body}") for body in results}
