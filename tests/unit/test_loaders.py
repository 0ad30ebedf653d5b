import io
import json
import re
import shutil
import textwrap
import zipfile

import pytest
import torch
from support.defaults import JSON, backend_for, bound, run
from torch import nn

from sageserve.backends.pytorch.loader import load_model
from sageserve.errors import BadRequest, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

LAYER = nn.Linear(2, 1)
ROWS = torch.tensor([[1.0, 2.0]])


def save_script(path):
    torch.jit.script(LAYER).save(str(path))


def save_export(path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(LAYER, (ROWS,), strict=False), file)


def serve(folder, body="[[1, 2]]"):
    backend = backend_for(folder)
    return backend.call_model(backend.read(body, JSON))


@pytest.mark.parametrize("save", [save_script, save_export])
@pytest.mark.parametrize("name", ["model.pt", "mön modèle.pth", "net.pt2"])
def test_the_only_model_file_loads_whatever_its_name(tmp_path, save, name):
    save(tmp_path / name)
    (tmp_path / f"._{name}").write_bytes(b"litter")
    (tmp_path / "folder.pt").mkdir()
    assert serve(tmp_path) == LAYER(ROWS)


@pytest.mark.parametrize(("name", "other"), [("model.pt", "a.pth"), ("net.pth", "model.pt2")])
def test_torchscript_comes_first(tmp_path, name, other):
    save_script(tmp_path / name)
    (tmp_path / other).write_bytes(b"not a model")
    assert serve(tmp_path) == LAYER(ROWS)


def test_exported_model_beats_the_weights_beside_it(tmp_path):
    save_export(tmp_path / "model.pt2")
    torch.save(LAYER.state_dict(), tmp_path / "weights.pth")
    assert serve(tmp_path) == LAYER(ROWS)


@pytest.mark.parametrize("save", [save_script, save_export])
def test_model_loads_onto_the_given_device(tmp_path, save):
    save(tmp_path / "model.pt")
    assert next(load_model(str(tmp_path), torch.device("meta")).parameters()).is_meta


def as_if_saved_on_a_gpu(path):
    """Rewrite the devices in a program's JSON files and in its pickles."""
    cpu, gpu = b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"

    def rewritten(data):
        if not data.startswith(b"PK"):
            data = re.sub(rb'"type": ?"cpu"(, ?"index": ?null)?', b'"type":"cuda","index":0', data)
            return data.replace(cpu, gpu)
        result = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
            for name in old.namelist():
                new.writestr(name, rewritten(old.read(name)))
        return result.getvalue()

    path.write_bytes(rewritten(path.read_bytes()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="The GPUs here are real")
def test_a_program_from_a_gpu_never_touches_the_gpu_that_it_was_saved_on(tmp_path):
    save_export(tmp_path / "model.pt2")
    as_if_saved_on_a_gpu(tmp_path / "model.pt2")
    assert serve(tmp_path) == LAYER(ROWS)
    with pytest.raises((AssertionError, RuntimeError)):  # As torch's own loader still does.
        torch.export.load(tmp_path / "model.pt2")


@pytest.mark.skipif(torch.cuda.is_available(), reason="The GPUs here are real")
def test_a_gpu_that_is_written_into_a_graph_is_replaced_only_during_the_load(tmp_path):
    class Moves(nn.Linear):
        def forward(self, rows):
            return super().forward(rows.to("cpu", torch.float32)) + torch.ones(1, device="cpu")

    layer = Moves(2, 1)
    torch.export.save(torch.export.export(layer, (ROWS,)), tmp_path / "model.pt2")
    as_if_saved_on_a_gpu(tmp_path / "model.pt2")
    assert serve(tmp_path) == layer(ROWS)
    torch.save(ROWS, tmp_path / "rows.bin")
    as_if_saved_on_a_gpu(tmp_path / "rows.bin")
    with pytest.raises(RuntimeError, match="on a CUDA device"):
        torch.load(tmp_path / "rows.bin")


def test_a_format_that_an_old_torch_lacks(tmp_path, monkeypatch):
    save_export(tmp_path / "model.pt2")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1+cpu"))
    with pytest.raises(ModelError, match=r"needs torch 2\.6 or later, and this is 2\.5\.1"):
        serve(tmp_path)


def test_a_model_that_needs_a_gpu_is_told_so(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise AssertionError("Torch not compiled with CUDA enabled")

    save_export(tmp_path / "model.pt2")
    monkeypatch.setattr(torch.export, "load", fail)
    with pytest.raises(ModelError, match="made for a GPU, and this worker has none"):
        serve(tmp_path)


needs_aotinductor = pytest.mark.skipif(
    not shutil.which("g++") or torch.__version__ < "2.8",
    reason="AOTInductor needs a C++ compiler, and a torch whose packages record their shapes",
)


@needs_aotinductor
def test_aotinductor_package(tmp_path, monkeypatch, caplog):
    class Scorer(nn.Embedding):
        def forward(self, ids, *, offsets):
            return super().forward(ids) + offsets

    layer, rows = Scorer(5, 2), {0: torch.export.Dim("rows", min=1, max=3)}
    example = (torch.tensor([1, 4]),), {"offsets": torch.ones(2, 2)}
    program = torch.export.export(layer, *example, dynamic_shapes={"ids": rows, "offsets": rows})
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))

    def send(ids, offsets):
        return serve(tmp_path, json.dumps({"offsets": offsets, "arg0": ids}))

    assert torch.equal(send([4.0], [[1, 1]]), layer.weight[4:] + 1)
    for ids, offsets, message in (
        ([1], [[1]], r"shape \[1..3, 2\], but got .* \[1, 1\]"),
        ([1], [1, 1], r"shape \[1..3, 2\]"),
        ([1] * 4, [[1, 1]] * 4, r"shape \[1..3\]"),
        ([1, 2], [[1, 1]], "share an axis"),
    ):
        with pytest.raises(BadRequest, match=message):
            send(ids, offsets)

    from_model_fn = torch._inductor.aoti_load_package(str(tmp_path / "model.pt2"))
    monkeypatch.chdir(tmp_path)  # This is the model's folder for `run`.
    answer = run(from_model_fn, '{"arg0": [4.0], "offsets": [[1, 1]]}')
    assert torch.equal(answer, layer.weight[4:] + 1)
    with pytest.raises(BadRequest, match=r"shape \[1..3, 2\], but got .* \[1, 1\]"):
        run(from_model_fn, '{"arg0": [4], "offsets": [[1]]}')
    assert "cannot be checked" not in caplog.text

    remove_input_checks(tmp_path / "model.pt2")
    bound(from_model_fn)
    assert "AOTInductor package cannot be checked" in caplog.text
    with pytest.raises(ModelError, match=r"^\S+ is an AOT.* not record .*Compile it .* model_fn"):
        send([4], [[1, 1]])


def remove_input_checks(path):
    """Leave the package's source as torch 2.6 writes it, with no record of the inputs."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".cpp"):
                data = re.sub(rb"(?ms)^[^\n]*void check_input_\d+\(.*?^}", b"", data)
            new.writestr(name, data)


@needs_aotinductor
def test_a_package_that_was_compiled_in_training_mode_is_refused(tmp_path):
    layers = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
    program = torch.export.export(layers, (torch.ones(3, 2),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    with pytest.raises(ModelError, match="batch norm and dropout in training mode"):
        serve(tmp_path)


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize(
    ("content", "cause"), [(LAYER.state_dict(), "state dict"), (LAYER, "pickled module")]
)
def test_file_from_torch_save_gets_a_model_fn_that_works(tmp_path, as_zip, content, cause):
    torch.save(content, tmp_path / "best.pth", _use_new_zipfile_serialization=as_zip)
    with pytest.raises(ModelError, match=f"best.pth is a {cause}") as caught:
        serve(tmp_path)
    lines = [line for line in str(caught.value).splitlines() if line.startswith(" ")]
    script = {"MyModel": lambda: nn.Linear(2, 1)}
    exec(textwrap.dedent("\n".join(line for line in lines if "my_model" not in line)), script)
    model = script["model_fn"](str(tmp_path))
    assert (model(ROWS), model.training) == (LAYER(ROWS), False)


def test_safetensors_get_a_model_fn_that_works(tmp_path):
    from safetensors.torch import save_model

    save_model(LAYER, tmp_path / "model.safetensors")
    with pytest.raises(ModelError) as caught:
        serve(tmp_path)
    lines = [line for line in str(caught.value).splitlines() if line.startswith(" ")]
    script = {"MyModel": lambda: nn.Linear(2, 1)}
    exec(textwrap.dedent("\n".join(lines)), script)
    model = script["model_fn"](str(tmp_path))
    assert (model(ROWS), model.training) == (LAYER(ROWS), False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "It holds: nothing"),
        ({"model.safetensors": b""}, "your own code can rebuild a model from model.safetensors"),
        ({"a.pt": b"", "b.pth": b"", "c.pt2": b""}, "several model files: a.pt, b.pth, c.pt2"),
        ({"model.pt": b"PK\x03\x04"}, r"model.pt \(4 bytes\) is cut short"),
        ({"model.pt": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"model.pt2": b"<html>403</html>"}, "model.pt2 is an HTML or XML page"),
        ({"model.pth": b""}, "model.pth is empty"),
        ({"model.pt.dvc": b""}, "model.pt is missing, and only its DVC pointer"),
        ({"model.safetensors": b"version https://git-lfs"}, "git lfs pull"),
        ({"weights.ckpt": b"version https://git-lfs"}, "git lfs pull"),
        ({"model.gguf": b"\x08"}, r"weights only for GGUF \(model.gguf\)"),
        ({"q4.gguf": b"GGUF"}, "weights only for GGUF"),
        ({"config.json": b'{"model_type": "bert"}'}, "holds a Hugging Face model"),
        ({"MLmodel": b"flavors: {sklearn: {}}"}, "flavor 'sklearn' from MLflow"),
    ],
)
def test_unusable_folder_names_the_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        serve(tmp_path)


def test_a_broken_link_is_named_unless_another_file_serves(tmp_path):
    (tmp_path / "latest.pt").symlink_to("gone.pt")
    with pytest.raises(ModelError, match=r"latest\.pt is a broken link to gone\.pt"):
        serve(tmp_path)
    save_script(tmp_path / "net.pt")
    assert serve(tmp_path) == LAYER(ROWS)


@pytest.mark.parametrize("save", [save_script, save_export])
def test_corruption_within_a_file_is_not_blamed_on_the_version(tmp_path, save):
    save(path := tmp_path / "model.pt")
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(len(content) // 2) + content[100 + len(content) // 2 :])
    with pytest.raises(ModelError, match=r"model\.pt is corrupt"):
        serve(tmp_path)


@pytest.mark.parametrize(("save", "name"), [(save_script, "model.pth"), (save_export, "model.pt2")])
def test_mlflow_s_pytorch_flavor(tmp_path, save, name):
    (tmp_path / "MLmodel").write_text("flavors: {pytorch: {model_data: data}}")
    (tmp_path / "data").mkdir()
    save(tmp_path / "data" / name)
    assert serve(tmp_path) == LAYER(ROWS)
    torch.save(LAYER, tmp_path / "data" / name)
    with pytest.raises(ModelError, match=r"mlflow\.pytorch\.load_model\(model_dir\)"):
        serve(tmp_path)


def test_missing_folder(tmp_path):
    with pytest.raises(ModelError, match="absent cannot be read: No such file"):
        serve(tmp_path / "absent")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("Unknown builtin op: torchvision::nms"), ModelError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RuntimeError),
        (MemoryError("no memory"), MemoryError),
    ],
)
def test_load_errors_keep_their_cause(tmp_path, monkeypatch, error, expected):
    def fail(*args, **kwargs):
        raise error

    save_script(tmp_path / "model.pt")
    monkeypatch.setattr(torch.jit, "load", fail)
    with pytest.raises(expected, match=str(error)):
        serve(tmp_path)
