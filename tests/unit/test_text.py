import csv

import pytest

from sageserve.backends.codecs.csv_dialect import csv_rows
from sageserve.cli.data_files import open_body
from sageserve.text import to_text

TEXT = "größe,b\r\n1,2\r"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_bytes_and_streams_are_read_in_any_unicode_encoding(encoding):
    data = TEXT.encode(encoding)
    assert to_text(data) == TEXT
    assert open_body(data).read() == "größe,b\n1,2\n"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16"])
def test_the_default_applies_only_to_text_without_a_mark(encoding):
    assert to_text(TEXT.encode(encoding), default="latin-1") == TEXT


def test_a_stray_byte_is_an_error_unless_the_caller_says_otherwise():
    with pytest.raises(UnicodeDecodeError):
        to_text(b"gr\xf6n")
    assert to_text(b"gr\xf6n", errors="replace") == "gr\ufffdn"


def test_csv_cells_may_be_quoted_after_a_space_and_span_lines():
    assert list(csv_rows(['1; "a;\n', 'b"\n'], ";")) == [["1", "a;\nb"]]
    assert list(csv_rows(['"a"b'], ",", strict=False)) == [["ab"]]
    with pytest.raises(csv.Error):
        list(csv_rows(['"a"b'], ","))
