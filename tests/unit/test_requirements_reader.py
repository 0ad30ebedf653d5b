"""Reading requirements files, and telling whether pip has anything to do."""

import zipfile

import pytest
from support.trees import write_tree
from support.wheels import build_wheel

from sageserve.errors import ModelError
from sageserve.models.requirements.reader import read_requirements
from sageserve.models.requirements.satisfied import is_satisfied


def read(folder, text, **others):
    write_tree(folder, {"requirements.txt": text, **others})
    return read_requirements(folder / "requirements.txt", {"VERSION": "1.0"})


def copied(wanted, folder):
    return wanted.write_copy(folder / "copy").read_text("utf-8-sig").splitlines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    text = "alpha==${VERSION}  # café\n\n beta \\\n >=2\ngamma".replace("\n", newline)
    wanted = read(tmp_path, text.encode(encoding))
    assert copied(wanted, tmp_path) == ["alpha==1.0", "", "beta  >=2", "", "gamma"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("./my wheels/a.whl", "{wheels}/a.whl"),
        (".\\my wheels\\a.whl", "{wheels}/a.whl"),
        ('"my wheels/a.whl"', "{wheels}/a.whl"),
        ("my wheels/a.whl; os_name == 'posix'", "{wheels}/a.whl ;  os_name == 'posix'"),
        ("a[x] @ file:my%20wheels/a.whl", "a[x] @ {wheels}/a.whl"),
        ("--find-links=my wheels", "--find-links {wheels}"),
        ("-f './my wheels'", "-f {wheels}"),
        ("a @ https://example.invalid/a.whl", "a @ https://example.invalid/a.whl"),
        ("-e git+ssh://git@example.invalid/a", "-e git+ssh://git@example.invalid/a"),
    ],
)
def test_local_paths_count_from_the_file(tmp_path, line, expected):
    wanted = read(tmp_path, line, **{"my wheels/a.whl": ""})
    assert copied(wanted, tmp_path) == [expected.format(wheels=(tmp_path / "my wheels").as_uri())]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n-r gone.txt", r"Line 2 of .*requirements.txt includes .*gone.txt"),
        ("-r requirements.txt", "includes itself"),
    ],
)
def test_unreadable_files(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("line", ["./w/a.whl", "-f w", "./w", "-r w/more.txt"])
def test_the_fingerprint_follows_contents_and_not_places(tmp_path, line):
    def fingerprint(name, wheel):
        files = {"w/a.whl": wheel, "w/more.txt": "a.whl", "inference.py": name}
        return read(tmp_path / name, f"# {name}\n{line}", **files).fingerprint()

    assert fingerprint("one", "same") == fingerprint("two", "same") != fingerprint("three", "new")


@pytest.mark.parametrize(
    ("text", "satisfied"),
    [
        ("# nothing", True),
        ("--extra-index-url https://example.invalid\nAlpha_One>=1", True),
        ("alpha-one==1.0 --hash=sha256:00", True),
        ("beta==2.0", True),
        ("gone; sys_platform == 'win32'", True),
        ("-r met.txt", True),
        ("-c limits.txt\nalpha-one", False),
        ("-r limits.txt", False),
        ("alpha-one>1", False),
        ("alpha-one[more]", False),
        ("broken", False),
        ("beta @ https://example.invalid/beta.whl", False),
        ("-r https://example.invalid/more.txt", False),
        ("not a requirement", False),
    ],
)
def test_what_counts_as_satisfied(tmp_path, text, satisfied):
    for name, version, requires in [
        ("alpha-one", "1.0", ["beta", "gone; extra == 'more'"]),
        ("beta", "2.0+cpu", ["alpha-one"]),
        ("broken", "1.0", ["gone"]),
    ]:
        with zipfile.ZipFile(build_wheel(tmp_path, name, version, requires=requires)) as wheel:
            wheel.extractall(tmp_path / "site")
    wanted = read(tmp_path, text, **{"limits.txt": "beta<2", "met.txt": "beta"})
    assert is_satisfied(wanted, [str(tmp_path / "site")]) is satisfied
