"""Every page's commands, typed in order into a folder with the files that the page speaks of."""

import re
import shutil

import pytest
from support.capture import CSV, event
from support.models import expected, write_files, write_model
from support.pages import PAGES, ROOT, Reader, blocks, can_run
from support.pretrained import SENTIMENT, downloaded

from sageserve.testing import Endpoint

ROW = [1, 2, 3, 4]
TUTORIAL = "docs/guides/tutorial.md"
# These guides go on from the tutorial's model.
SEQUELS = [f"docs/guides/{name}.md" for name in ("script", "many-models", "faster", "production")]
WITH_CLIENTS = ("docs/guides/chat.md", "docs/guides/search.md")  # tests/clients follows these.
TYPED = [
    page
    for page in PAGES
    if page not in WITH_CLIENTS
    and any(can_run(command) for block in blocks(page) for command, _ in block.commands)
]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """A folder with the model, the script and the request that the tutorial makes."""
    with Reader(tmp_path_factory.mktemp("tutorial")) as reader:
        for block in blocks(TUTORIAL):
            if block.language == "python":
                follow(block.text, reader)
            for command, _ in block.commands:
                if command.startswith("echo"):
                    assert reader.type(command)[0] == 0
    return reader.folder


def lay_out(page, reader, tutorial):
    folder = reader.folder
    generated = shutil.ignore_patterns("weights", "model.pt", "__pycache__")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=generated)
    if page == "docs/reference/huggingface.md":
        shutil.copytree(downloaded(SENTIMENT), folder / "my-model")
    elif page in (TUTORIAL, *SEQUELS):
        shutil.copytree(tutorial, folder, dirs_exist_ok=True)
    elif page == "docs/reference/transform.md":
        write_model(folder / "my-model")
        write_files(folder, {"rows.csv": "7,1,2,3,4\n"})
    elif page == "docs/guides/migration.md":
        write_files(folder, {"capture/a.jsonl": capture()})
        shutil.make_archive(folder / "old", "gztar", write_model(folder / "old"))
    elif page == "README.md":
        assert reader.type("python examples/classifier/train.py")[0] == 0


def capture():
    """As on the page: one reply has changed its shape, and one is rounded."""
    same = event("0", [ROW], expected([ROW]).tolist())
    flat = event("88c780f6-907f-4669-8ba9-55f3e4096150", "1,2,3,4", expected(ROW).tolist(), CSV)
    rounded = event("1", [ROW], expected([ROW]).double().round(decimals=6).tolist())
    return same * 6 + rounded + same * 34 + flat + same * 158


def without_figures(output):
    """Times, sizes and counts differ between machines, and so does the advice on sharing."""
    lines = [line for line in output.splitlines() if "SAGESERVE_SHARE_MODEL" not in line]
    return re.sub(r"-?\d[\d.]*( (m?s|[kM]?B|workers?|threads?)\b)?", "N", "\n".join(lines)).split()


@pytest.mark.parametrize("page", TYPED)
def test_the_commands_work_and_print_what_the_page_shows(page, tutorial, tmp_path):
    with Reader(tmp_path) as reader:
        lay_out(page, reader, tutorial)
        for block in blocks(page):
            if page == "docs/guides/script.md" and block.language == "python":
                follow(block.text, reader)
            for command, shown in block.commands:
                if can_run(command):
                    code, output = reader.type(command)
                    usual = {6 if "Different" in shown else 0}
                    # The pages' models are too small for `optimize` to gain, except by chance.
                    assert code in ({0, 5} if " optimize " in command else usual), command
                    assert not shown or without_figures(output) == without_figures(shown)


def test_the_tutorials_script_refuses_a_missing_number(tutorial):
    with Endpoint(tutorial / "my-model") as endpoint:
        assert endpoint.invoke("0.9,,0.1,0.2", "text/csv").status == 400


def follow(code, reader):
    """A block that starts with a file's name is that file, and any other is run."""
    if named := re.match(r"# (\S+\.py)\n", code):
        write_files(reader.folder, {named[1]: code})
    elif "from sagemaker." not in code:
        write_files(reader.folder, {"step.py": code})
        assert reader.type("python step.py")[0] == 0
