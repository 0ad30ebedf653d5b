"""The shapes in which people make model folders."""

import io
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from support.mock_server import mock_server, point_aws_at
from support.trees import read_tree, write_tree

from sageserve.errors import ModelError
from sageserve.models.layout.contents import Script
from sageserve.models.layout.find import find_layout, find_shared
from sageserve.models.source import HOOKS

HOOK = "def model_fn(model_dir): ...\n"
MANIFEST = "MAR-INF/MANIFEST.json"
NATIVE = {MANIFEST: '{"model": {"handler": "handler.py"}}', "handler.py": ""}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def tarball(folder):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add(folder, ".")
    return buffer.getvalue()


@pytest.fixture
def model(tmp_path):
    return tmp_path / "ml" / "model"


@pytest.fixture
def find(tmp_path, model):
    def find(files, program=None, submit=None, **options):
        if files is not None:
            write_tree(model, files)
        before = read_tree(model)
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        layout = find_layout(
            model, program=program, submit_directory=submit, scratch=scratch, **options
        )
        assert read_tree(model) == before
        return layout

    return find


def test_the_usual_folder(find, model):
    names = "model.pt model-config.yaml code/inference.py code/requirements.txt code/lib/dep.py"
    layout = find(dict.fromkeys(names.split(), HOOK), "inference.py", "/nowhere/code")
    assert layout.root == model
    assert layout.script == Script("inference", model / "code/inference.py")
    assert layout.import_paths == (model / "code", model, model / "code/lib")
    assert layout.requirements == model / "code/requirements.txt"
    assert layout.config_file == model / "model-config.yaml"
    assert (layout.native_handler, layout.notes, layout.warnings) == (None, (), ())


@pytest.mark.parametrize(
    ("program", "files", "module"),
    [
        (None, ["code/inference.py", "inference.py"], "inference"),
        (None, ["inference.py", "code/old/inference.py"], "inference"),
        ("serve", ["code/serve.py"], "serve"),
        ("serve", ["code/serve/__init__.py"], "serve"),
        ("pkg.serve", ["code/pkg/serve.py"], "pkg.serve"),
        ("src/run.py", ["code/src/run.py", "code/old/run.py"], "run"),
        ("src\\run.py", ["code/src/run.py", "code/old/run.py"], "run"),
        ("src/run.py", ["code/src/run.py", "code/src/__init__.py"], "src.run"),
        ("run.py", ["code/a/b/run.py", "code/.ipynb_checkpoints/run.py"], "run"),
        ("./run.py", ["code/run.py"], "run"),
        ("code/run.py", ["code/run.py", "code/__init__.py"], "run"),
        ("/only/on/the/client/run.py", ["code/run.py"], "run"),
        ("{model}/code/b/run.py", ["code/b/run.py", "code/a/run.py"], "run"),
        ("mon modèle-v1.2.py", ["code/mon modèle-v1.2.py"], "mon modèle-v1_2"),
    ],
)
def test_the_script_is_found(find, model, program, files, module):
    layout = find(dict.fromkeys(files, HOOK), program and program.format(model=model))
    assert layout.script == Script(module, model / files[0])
    assert layout.root == model


def test_a_nested_script_has_its_siblings_and_requirements(find, model):
    layout = find({"code/src/run.py": HOOK, "code/src/requirements.txt": ""}, "run.py")
    assert layout.import_paths == (model / "code/src", model / "code", model)
    assert layout.requirements == model / "code/src/requirements.txt"


def test_a_base_name_that_is_not_unique_is_refused(find):
    with pytest.raises(ModelError, match=r"a/run.py, b/run.py.*SAGEMAKER_PROGRAM"):
        find({"code/a/run.py": HOOK, "code/b/run.py": HOOK}, "run.py")


def test_a_library_with_an_inference_module_is_not_the_script(find):
    assert find({"model.pt": "", "code/yolo/inference.py": "x = 1"}).script is None


@pytest.mark.parametrize("top", ["mon modèle", "opt/ml/model"])
@pytest.mark.parametrize("inside", ["model.pt", "code/inference.py", "inference.py"])
def test_an_extra_top_folder_among_litter(find, model, top, inside):
    litter = [".DS_Store", "._model.pt", "__MACOSX/._x", ".ipynb_checkpoints/inference.py"]
    layout = find(dict.fromkeys([f"{top}/{inside}", *litter], HOOK))
    assert layout.root == model / top
    assert "extra top folder" in layout.notes[-1]


def test_a_lone_folder_with_no_model_in_it_is_not_the_root(find, model):
    assert find({"data/labels.txt": ""}).root == model


def test_links_in_a_circle_end(find, model):
    (write_tree(model / "code", {"other.py": ""}) / "again").symlink_to("..")
    with pytest.raises(ModelError, match=r"scripts are: code/other\.py\."):
        find({}, "run.py")


def test_an_installed_module_is_found_without_importing_it(find, tmp_path, monkeypatch):
    files = {"shop/__init__.py": "raise SystemExit", "shop/serving.py": ""}
    monkeypatch.syspath_prepend(write_tree(tmp_path / "site", files))
    assert find({"model.pt": ""}, "shop.serving").script == Script("shop.serving")
    with pytest.raises(ModelError, match="not found"):
        find({}, "shop.other")


def test_a_module_may_come_from_the_requirements(find):
    assert find({"code/requirements.txt": "shop"}, "shop.serving").script == Script("shop.serving")


@pytest.mark.parametrize("program", ["inference.py", "run.py", "code.py"])
def test_a_missing_program_is_fatal_and_the_scripts_are_listed(find, program):
    with pytest.raises(ModelError, match=rf"'{program}' was not found.*code/serve.py, other.py"):
        find({"model.pt": "", "code/serve.py": "", "code/._serve.py": "", "other.py": ""}, program)


def test_only_inference_py_may_be_missing(find):
    layout = find({"model.pt": "", "net.py": "class Net: ..."}, "inference.py")
    assert layout.script is None
    assert "default handlers" in layout.warnings[0]
    with pytest.raises(ModelError, match="not found"):
        find({}, "run.py")


@pytest.mark.parametrize(
    ("program", "multi_model"),
    [(None, False), ("inference.py", False), (None, True), ("a.py", True)],
)
@pytest.mark.parametrize(
    "file", ["code/serve.py", "code/a/b/serve.py", "serve.py", "src/inference.py", "a/b/serve.py"]
)
def test_hooks_in_an_unnamed_script_are_refused_with_two_ways_out(
    find, model, file, program, multi_model
):
    with pytest.raises(ModelError) as refusal:
        find({"model.pt": "", file: HOOK}, program, multi_model=multi_model)
    assert f"{model / file} defines model_fn" in str(refusal.value)
    name, blank = re.search(r"SAGEMAKER_PROGRAM=(\S+).* empty (.+)\.$", str(refusal.value)).groups()
    assert find({}, name, multi_model=multi_model).script.file == model / file
    layout = find({blank: ""}, program, multi_model=multi_model)
    assert (layout.script, layout.warnings) == (None, ())


@pytest.mark.parametrize(
    "source",
    [
        *(f"def {hook}(*arguments): ..." for hook in HOOKS),
        "async def predict_fn(data, model): ...",
        "from shop.serving import load as model_fn",
        "import torch\nmodel_fn = torch.load",
        "try:\n    import a\nexcept ImportError:\n    def model_fn(folder): ...",
        "if __name__ == '__main__':\n    pass\nelse:\n    model_fn = lambda folder: 1",
        "\ufeffdef model_fn(folder):\r\n    return (",
        "def model_fn(folder): ...".encode("utf-16"),
    ],
)
def test_every_way_to_define_a_hook_counts(find, source):
    with pytest.raises(ModelError, match=r"serve\.py defines \w+_fn"):
        find({"model.pt": "", "code/serve.py": source})


@pytest.mark.parametrize(
    "source",
    [
        "def collate_fn(rows): ...",
        "# Write a model_fn one day.\n'def model_fn(folder)'",
        "class Trainer:\n    def predict_fn(self): ...",
        "def train(model_fn):\n    def input_fn(): ...",
        "model_fn = 'model.pt'\ninput_fn = sys.argv[1]",
        "if __name__ == '__main__':\n    output_fn = os.path.join('a', 'b')",
        "from shop import model_fn as build",
    ],
)
def test_a_file_without_hooks_is_only_pointed_out(find, source):
    layout = find({"model.pt": "", "code/train.py": source})
    assert layout.script is None
    assert "code/train.py" in layout.warnings[0]


@pytest.mark.parametrize("name", ["inference.py.txt", "inference.PY", "inference"])
def test_hooks_in_a_file_that_an_editor_has_misnamed_are_refused(find, model, name):
    with pytest.raises(ModelError, match=f"rename it to {model}/code/inference.py"):
        find({"model.pt": "", f"code/{name}": HOOK})


def test_an_unnamed_script_in_the_submit_directory_is_refused(find, tmp_path):
    code = str(write_tree(tmp_path / "source", {"serve.py": HOOK}))
    message = rf"SAGEMAKER_PROGRAM=serve\.py.* empty {code}/inference\.py"
    with pytest.raises(ModelError, match=message):
        find({"model.pt": ""}, submit=code)
    with pytest.raises(ModelError, match=message):
        find_shared(program=None, submit_directory=code, scratch=tmp_path)
    write_tree(tmp_path / "source", {"inference.py": "# The defaults will do.\n\n"})
    assert find({}, submit=code).script is None


def test_requirements_in_the_root_are_pointed_out(find):
    layout = find({"inference.py": HOOK, "requirements.txt": "x"})
    assert layout.requirements is None
    assert "Move it into code/" in layout.warnings[0]


@pytest.mark.parametrize(("files", "state"), [(None, "does not exist"), ({"._x": ""}, "is empty")])
def test_no_model_at_all(find, model, files, state):
    with pytest.raises(ModelError, match=f"{model} {state}"):
        find(files)


@pytest.mark.parametrize("form", ["{folder}", "file://{folder}", "{uri}", "{tar}", "file:///gone"])
def test_the_submit_directory(find, model, tmp_path, form):
    # The last form is the SDK's local mode, which mounts the folder beside the model's.
    folder = model.with_name("code") if "gone" in form else tmp_path / "my code"
    write_tree(folder, {"run.py": HOOK, "requirements.txt": ""})
    (tmp_path / "source.tar.gz").write_bytes(tarball(folder))
    submit = form.format(folder=folder, uri=folder.as_uri(), tar=tmp_path / "source.tar.gz")
    layout = find({"model.pt": ""}, "run.py", submit)
    assert layout.root == model
    assert layout.script.file.read_text() == HOOK
    assert layout.import_paths == (layout.script.file.parent, model)
    assert layout.requirements == layout.script.file.with_name("requirements.txt")


def test_a_submitted_script_needs_no_model_folder(find, tmp_path):
    code = write_tree(tmp_path / "source", {"inference.py": HOOK})
    assert find(None, submit=str(code)).root.is_dir()


def test_s3_is_retried_and_asked_only_when_needed(find, tmp_path, monkeypatch):
    body = tarball(write_tree(tmp_path / "source", {"run.py": HOOK}))
    replies = {"/bucket/a b/sourcedir.tar.gz": [(200, body), (503, b"")]}
    with mock_server(lambda request: replies[request.path.replace("%20", " ")].pop()) as url:
        point_aws_at(url, monkeypatch)
        layout = find({"model.pt": ""}, "run.py", "s3://bucket/a b/sourcedir.tar.gz")
        assert layout.script.file.read_text() == HOOK
        assert find({"code/run.py": ""}, "run.py", "s3://bucket/other").script.module == "run"


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "us-west-2"},
        {"AWS_DEFAULT_REGION": "eu-west-1", "SAGEMAKER_REGION": "us-west-2"},
        {"AWS_REGION": "", "SAGEMAKER_REGION": "eu-west-1"},
    ],
)
def test_s3_is_asked_in_the_endpoints_region(find, monkeypatch, variables):
    signatures = []
    with mock_server(lambda r: signatures.append(r.headers["Authorization"]) or (403, b"")) as url:
        point_aws_at(url, monkeypatch)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ModelError):
            find({"model.pt": ""}, "run.py", "s3://bucket/key")
    assert "/eu-west-1/s3/" in signatures[0]


@pytest.mark.parametrize(
    "files",
    [{"flow.WAR": ""}, {"flow.war": "", "a.mar": "", "b.mar": ""}, {"WAR-INF/MANIFEST.json": ""}],
)
def test_a_workflow_is_refused(find, files):
    with pytest.raises(ModelError, match="workflows are not supported"):
        find(files)


def test_a_refusal_by_s3_is_explained_at_once(find, monkeypatch):
    replies = [(403, b"<Error><Code>AccessDenied</Code></Error>")]
    with mock_server(lambda _: replies.pop()) as url:
        point_aws_at(url, monkeypatch)
        with pytest.raises(ModelError, match=r"s3://bucket/key.*AccessDenied.*s3:GetObject"):
            find({"model.pt": ""}, "run.py", "s3://bucket/key")


@pytest.mark.parametrize("program", [None, "inference.py"])
@pytest.mark.parametrize(
    "files",
    [
        {"any name.mar": zipped(NATIVE), "._any name.mar": ""},
        {"top/a.mar": zipped({f"folder/{name}": text for name, text in NATIVE.items()})},
        {"a.mar": zipped(NATIVE), "model.pt": zipped({"state/data.pkl": ""})},
        {**NATIVE, "inference.py": ""},
        {"README": "", **{f"unzipped/{name}": text for name, text in NATIVE.items()}},
    ],
)
def test_a_prebuilt_archive(find, files, program):
    layout = find(files, program)
    assert (layout.native_handler, layout.script) == ("handler.py", None)
    assert (layout.root / MANIFEST).is_file()
    assert layout.import_paths == (layout.root,)


def test_a_program_named_beside_an_archive_must_be_in_it(find):
    assert find({"a.mar": zipped(NATIVE)}, "handler.py").native_handler == "handler.py"
    with pytest.raises(ModelError, match=r"'run\.py' was not found"):
        find({}, "run.py")


def test_a_script_beats_an_archive(find):
    layout = find({"a.mar": "never opened", "code/inference.py": HOOK})
    assert layout.script.module == "inference"
    assert "a.mar" in layout.notes[0]


def test_torchscript_beside_an_archive_is_still_served(find):
    layout = find({"a.mar": zipped(NATIVE), "model.pt": zipped({"model/constants.pkl": ""})})
    assert layout.native_handler is None
    assert "a.mar" in layout.warnings[0]


def test_a_manifest_without_a_handler_leaves_room_for_a_script(find):
    assert find({MANIFEST: "{}"}).native_handler == ""
    assert find({"code/inference.py": HOOK}).script.module == "inference"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.mar": "", "b.mar": ""}, "several archives: a.mar, b.mar"),
        ({"a.mar": zipped(NATIVE)[:-30]}, "a.mar is truncated or corrupt"),
        ({"a.mar": zipped({"handler.py": ""})}, "a.mar has no MAR-INF"),
    ],
)
def test_unusable_archives(find, files, message):
    with pytest.raises(ModelError, match=message):
        find(files)


@pytest.fixture
def shared(tmp_path):
    code = write_tree(tmp_path / "shared", {"run.py": HOOK, "requirements.txt": ""})
    return find_shared(program="run.py", submit_directory=str(code), scratch=tmp_path)


def test_weights_alone_use_the_shared_script(find, model, shared):
    layout = find({"model.pt": ""}, "run.py", multi_model=True, shared=shared)
    assert (layout.root, layout.script) == (model, shared.script)
    assert layout.import_paths == (shared.root, model)
    assert (layout.requirements, shared.requirements) == (None, shared.root / "requirements.txt")


@pytest.mark.parametrize("name", ["code/run.py", "code/inference.py"])
def test_a_models_own_script_beats_the_shared_one(find, model, shared, name):
    assert find({name: HOOK}, "run.py", multi_model=True, shared=shared).script.file == model / name


def test_a_models_own_archive_beats_the_shared_script(find, shared):
    layout = find({"a.mar": zipped(NATIVE)}, "run.py", multi_model=True, shared=shared)
    assert layout.native_handler == "handler.py"


def test_among_many_models_a_missing_program_is_a_warning(find, tmp_path):
    assert find_shared(program="run.py", submit_directory="/gone", scratch=tmp_path) is None
    layout = find({"model.pt": ""}, "run.py", multi_model=True)
    assert layout.script is None
    assert "'run.py' was not found" in layout.warnings[0]


def test_start_up_imports_nothing_heavy():
    ours = "sageserve.models.layout.find, sageserve.models.requirements.installer"
    source = f"import sys, {ours}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"boto3", "numpy", "packaging", "tarfile", "torch"} & set(modules)
