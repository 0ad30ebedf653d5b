"""`sageserve compare`, against the real sagemaker-pytorch-inference."""

import pytest
from support.capture import CSV, JSON, NPY, npy
from support.cli import run
from support.models import base_with, write_files, write_model
from support.server import until

FILES = {
    "rows.json": "[[1, 2, 3, 4], [5, 6, 7, 8]]",
    "rows.csv": "1.5,2.5,3.5,4.5\n5.5,6.5,7.5,8.5\n",
    "rows.npy": npy([[1, 2, 3, 4]], "f4"),
    "one-row.csv": "1.5,2.5,3.5,4.5\n",
}


@pytest.fixture(scope="module")
def old(tmp_path_factory, incumbent):
    base = base_with(tmp_path_factory.mktemp("base"))
    with incumbent(base) as server:
        until(lambda: server.ready().invoke(FILES["rows.json"]).status == 200)
        yield f"http://127.0.0.1:{server.port}"


@pytest.mark.parametrize("accept", [JSON, CSV, NPY])
def test_only_one_csv_row_differs_and_the_hint_cures_it(old, tmp_path, accept):
    data = write_files(tmp_path / "in", FILES)
    options = ["--against", old, "--input", data, "--accept", accept, "--json"]

    report = run("compare", write_model(tmp_path / "model"), *options).json()

    shape = report["differences"]["shape"]
    assert (report["matched"], report["different"]) == (3, 1)
    assert shape["examples"][0]["source"] == str(data / "one-row.csv")
    cure = shape["hints"][0]["text"].partition("add to the script: ")[2]
    cured = run("compare", write_model(tmp_path / "cured", cure), *options)
    assert (cured.code, cured.json()["matched"]) == (0, 4)


def test_an_old_error_is_shown_without_its_traceback(old, tmp_path):
    data = write_files(tmp_path, {"narrow.json": "[[1, 2]]"}) / "narrow.json"
    result = run("compare", write_model(tmp_path / "model"), "--against", old, "--input", data)
    assert result.code == 6
    assert (
        "old  500: The following operation failed in the TorchScript interpreter.\n" in result.out
    )
    assert "Errors now have a fitting status" in result.out
