import ast
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest
from support.old_archives import OLD_ARCHIVES
from support.trees import read_tree, write_tree

from sageserve.errors import ModelError
from sageserve.models.archive import unpack
from sageserve.models.layout.contents import Script
from sageserve.models.layout.find import find_layout
from sageserve.models.packaging import package_mar, package_tarball

FILES = {
    "mon modèle.pt": random.Random(0).randbytes(3_000_000),
    "vocabulary.txt": b"word\n" * 600_000,
    "code/inference.py": b"def model_fn(model_dir): ...\n",
    "code/requirements.txt": b"",
}
MANIFEST = "MAR-INF/MANIFEST.json"

either = pytest.mark.parametrize("package", [package_tarball, package_mar])


@pytest.fixture
def model(tmp_path):
    return write_tree(tmp_path / "model", FILES)


def contents(archive):
    folder = archive.with_name(f"{archive.name}.unpacked")
    unpack(archive, folder)
    return read_tree(folder)


def users_files(archive):
    ours = ("_sageserve", "MAR-INF")
    return {name: data for name, data in contents(archive).items() if not name.startswith(ours)}


def layout_of(archive, tmp_path):
    folder, scratch = write_tree(tmp_path / "served", {}), write_tree(tmp_path / "scratch", {})
    shutil.copy(archive, folder)
    return find_layout(folder, program=None, submit_directory=None, scratch=scratch)


@either
def test_the_right_root_with_no_litter_and_no_links(tmp_path, package):
    model = write_tree(tmp_path / "model/top", {**FILES, "._x": "", "code/__pycache__/a.pyc": ""})
    (model / "linked").symlink_to(write_tree(tmp_path / "blobs", {"a": "blob"}))
    (model / "again").symlink_to(".")
    package(model.parent, tmp_path / "out")
    shutil.rmtree(tmp_path / "blobs")
    assert users_files(tmp_path / "out") == {**FILES, "linked/a": b"blob"}


def test_a_tarball_is_one_gzip_member_that_common_readers_take(model, tmp_path):
    data = package_tarball(model, tmp_path / "out").path.read_bytes()
    member = zlib.decompressobj(wbits=31)
    member.decompress(data)
    assert (member.eof, member.unused_data) == (True, b"")
    with tarfile.open(fileobj=io.BytesIO(data), mode="r|gz") as tar:
        assert {i.name: tar.extractfile(i).read() for i in tar if i.isfile()} == FILES
    folder = write_tree(tmp_path / "gnu", {})
    result = subprocess.run(["tar", "xz"], input=data, cwd=folder, capture_output=True)
    assert (result.returncode, result.stderr, read_tree(folder)) == (0, b"", FILES)


@either
def test_weights_are_stored_and_text_is_compressed(model, tmp_path, package):
    # Like float weights these would shrink by a tenth, and like tied ones they repeat.
    weights = bytes(byte & 0x7F for byte in FILES["mon modèle.pt"][:600_000]) * 5
    write_tree(model, {"mon modèle.pt": weights, "vocabulary.txt": b"word\n" * 60_000})
    assert weights[1_500_000:1_500_100] in package(model, tmp_path / "out").path.read_bytes()
    write_tree(model, {"mon modèle.pt": weights[:1000]})
    size = package(model, tmp_path / "out").size
    # A .mar also holds the handler's source, whose size is not the point here.
    write_tree(model, {"vocabulary.txt": b""})
    assert size - package(model, tmp_path / "out").size < 30_000


@either
def test_the_same_files_give_the_same_bytes(model, tmp_path, package):
    other = write_tree(tmp_path / "other", dict(reversed(FILES.items())))
    os.utime(other / "vocabulary.txt", (0, 0))
    (other / "vocabulary.txt").chmod(0o600)
    first = package(model, tmp_path / "first").path.read_bytes()
    assert package(other, tmp_path / "second").path.read_bytes() == first


@either
def test_an_archive_never_holds_itself(model, package, monkeypatch):
    monkeypatch.chdir(model)
    first = package(Path(), Path("out.mar")).path.read_bytes()
    assert package(Path(), Path("out.mar")).path.read_bytes() == first
    assert read_tree(model) == {**FILES, "out.mar": first}


@either
def test_an_interruption_leaves_the_old_file_alone(model, tmp_path, package):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    folder = write_tree(tmp_path / "dist", {"out": "old"})
    with pytest.raises(KeyboardInterrupt):
        package(model, folder / "out", progress=interrupt)
    assert (os.listdir(folder), (folder / "out").read_text()) == (["out"], "old")


@either
def test_progress_and_constant_memory(model, tmp_path, package):
    os.truncate(model / "vocabulary.txt", 50_000_000)
    reports = []
    tracemalloc.start()
    package(model, tmp_path / "out", progress=lambda *report: reports.append(report))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15_000_000
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1] > 50_000_000


def test_a_mar_takes_files_too_large_for_plain_zip(model, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1_000_000)  # Gigabytes would take too long.
    assert users_files(package_mar(model, tmp_path / "out").path) == FILES


@either
def test_a_code_folder_joins_the_models_own(model, tmp_path, package):
    code = write_tree(tmp_path / "source", {"inference.py": "new", "util/a.py": ""})
    package(model, tmp_path / "out", code=code)
    added = {"code/inference.py": b"new", "code/util/a.py": b""}
    assert users_files(tmp_path / "out") == FILES | added
    assert read_tree(model) == FILES


@either
def test_mistakes_are_caught_before_writing(model, tmp_path, package):
    with pytest.raises(ModelError, match=f"looked in {model},.*code/inference.py"):
        package(model, tmp_path / "out", program="run.py")
    with pytest.raises(ModelError, match="gone does not exist"):
        package(model, tmp_path / "out", code=tmp_path / "gone")
    (model / "weights").symlink_to("gone")
    with pytest.raises(ModelError, match="weights is a broken link"):
        package(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


@either
def test_a_folder_that_plainly_cannot_load_gets_a_warning(tmp_path, package):
    model = write_tree(tmp_path / "model", {"model.safetensors": "", "state.pth": b"\x80"})
    (warning,) = package(model, tmp_path / "out").warnings
    assert warning.startswith(f"{model} has no script, and no TorchScript")
    assert (
        package(
            write_tree(model, {"config.json": '{"model_type": "bert"}'}), tmp_path / "out"
        ).warnings
        == ()
    )


def test_a_mar_remembers_its_program(model, tmp_path):
    write_tree(model, {"code/src/run.py": ""})
    mar = package_mar(model, tmp_path / "a.mar", program="run.py", name="shop").path
    manifest = json.loads(contents(mar)[MANIFEST])
    assert manifest["model"]["modelName"] == "shop"
    assert "configFile" not in manifest["model"]
    layout = layout_of(mar, tmp_path)
    root = layout.root
    assert (layout.script, layout.native_handler) == (Script("run", root / "code/src/run.py"), None)
    assert layout.import_paths == (root / "code/src", root / "code", root)
    assert layout.requirements == root / "code/requirements.txt"


@either
def test_hooks_in_an_unnamed_script_stop_the_packaging(tmp_path, package):
    model = write_tree(
        tmp_path / "model", {"model.pt": "", "code/serve.py": "def model_fn(_): ..."}
    )
    with pytest.raises(ModelError, match=f"{model}/code/serve.py.*empty {model}/code/inference.py"):
        package(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


def test_a_mar_that_recorded_the_defaults_keeps_them_beside_an_unnamed_script(tmp_path):
    """Release 0.1.0 wrote such archives, with a warning."""
    mar = package_mar(write_tree(tmp_path / "model", {"model.pt": ""}), tmp_path / "a.mar").path
    with zipfile.ZipFile(mar, "a") as archive:
        archive.writestr("code/serve.py", "def model_fn(_): ...")
    layout = layout_of(mar, tmp_path)
    assert (layout.script, layout.native_handler, layout.warnings) == (None, None, ())
    again = package_mar(layout.root, tmp_path / "b.mar").path
    assert json.loads(contents(again)[MANIFEST])["sageserve"]["module"] is None


def test_packaging_our_own_mar_again_changes_nothing(model, tmp_path):
    folder = write_tree(tmp_path / "first", {})
    first = package_mar(write_tree(model, {"model-config.yaml": "a: 1"}), folder / "a.mar").path
    assert package_mar(folder, tmp_path / "b.mar").path.read_bytes() == first.read_bytes()


def test_a_native_archive_keeps_its_handler(tmp_path):
    files = {MANIFEST: b'{"model": {"handler": "h.py"}}', "h.py": b""}
    mar = package_mar(write_tree(tmp_path / "model", files), tmp_path / "a.mar").path
    assert contents(mar) == files


# Third parties import what they like, so only the imports of the bundle's own code are blocked.
IMPORT_BACKENDS = """
import builtins, importlib, pkgutil, sys

bundle, *allowed = sys.argv[1:]
sys.path.insert(0, bundle)
allowed, real_import = {*allowed, *sys.stdlib_module_names, "sageserve"}, builtins.__import__

def guarded(name, globals=None, locals=None, fromlist=(), level=0):
    importer = (globals or {}).get("__name__", "")
    if importer.startswith("sageserve") and not level and name.partition(".")[0] not in allowed:
        raise ModuleNotFoundError(f"{importer} imports {name}", name=name)
    return real_import(name, globals, locals, fromlist, level)

builtins.__import__ = guarded
import sageserve.backends
assert sageserve.backends.__file__.startswith(bundle)
for module in pkgutil.walk_packages(sageserve.backends.__path__, "sageserve.backends."):
    try:
        importlib.import_module(module.name)
    except ImportError as error:
        print(module.name, error.name)
"""
# What docs/reference/models.md says that a machine with stock TorchServe needs.
DOCUMENTED = ["ts", "torch", "numpy", "yaml", "orjson", "sagemaker_inference"]
IMAGE_CODEC = "sageserve.backends.codecs.image"


@pytest.fixture
def bundle(model, tmp_path):
    unpack(package_mar(model, tmp_path / "a.mar").path, tmp_path / "unpacked")
    return tmp_path / "unpacked" / "_sageserve"


def test_the_bundled_backends_import_with_only_the_documented_packages(bundle):
    command = [sys.executable, "-Ic", IMPORT_BACKENDS, bundle, *DOCUMENTED]
    for line in subprocess.check_output(command, text=True).splitlines():
        module, missing = line.split()
        assert (module, missing) == (IMAGE_CODEC, "PIL") or ".huggingface." in module, line
    # TorchServe depends on psutil, and transformers on the last two.
    optional = ["PIL", "psutil", "transformers", "safetensors", "tokenizers"]
    assert subprocess.check_output([*command, *optional], text=True) == ""


def test_the_bundle_has_what_the_backends_import_on_demand(bundle):
    files = (bundle / "sageserve" / "backends").rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    needed = {name.split(".")[1] for name in modules if name.startswith("sageserve.")}
    assert needed <= {path.stem for path in (bundle / "sageserve").iterdir()}


@pytest.mark.parametrize("commit", OLD_ARCHIVES)
def test_a_mar_of_format_1_stays_readable(tmp_path, commit):
    layout = layout_of(OLD_ARCHIVES[commit], tmp_path)
    assert layout.script == Script("inference", layout.root / "code/inference.py")
    assert layout.script.file.is_file()
    assert layout.native_handler is None
    assert layout.import_paths == (layout.root / "code", layout.root)
