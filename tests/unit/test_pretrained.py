"""Which model is found in each kind of folder. Only the files' names and settings matter here."""

import json
import os

import pytest
import yaml
from support.trees import write_tree

from sageserve.errors import ModelError
from sageserve.models.huggingface.pretrained import find_pretrained, holds_pretrained
from sageserve.models.layout.find import find_layout
from sageserve.models.packaging import package_mar, package_tarball

CONFIG = {"config.json": '{"model_type": "bert"}'}
MODEL = CONFIG | {"model.safetensors": "weights"}
TOKENIZER = {"tokenizer.json": "{}", "tokenizer_config.json": "{}"}
FINAL = MODEL | {"training_args.bin": ""}
TIMM = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {"crop_pct": 0.95}}


def under(name, files):
    return {f"{name}/{path}": content for path, content in files.items()}


def adapter(base="org/bert"):
    config = json.dumps({"base_model_name_or_path": base})
    return {"adapter_config.json": config, "adapter_model.safetensors": "weights"}


def state(best, steps=0, loss=0.5):
    history = [{"step": step, "loss": loss, "grad_norm": float("nan")} for step in range(steps)]
    content = {"best_model_checkpoint": best, "log_history": history}
    return {"trainer_state.json": json.dumps(content)}


def checkpoint(step, best=None, model=MODEL, loss=0.5):
    training = {"training_args.bin": "", "optimizer.pt": "", "rng_state.pth": ""}
    return under(f"checkpoint-{step}", model | training | state(best, step, loss))


def mlflow(flavor="transformers", pyfunc=None, **settings):
    flavors = {"python_function": pyfunc or {}, flavor: settings}
    return {"MLmodel": yaml.safe_dump({"flavors": flavors}), "requirements.txt": "mlflow"}


def snapshot(commit):
    return under(f"models--org--name/snapshots/{commit}", MODEL | TOKENIZER)


RUN = checkpoint(9, "out/checkpoint-9") | checkpoint(10, "out/checkpoint-9")
COMPONENTS = under("components/tokenizer", TOKENIZER)
MLFLOW = mlflow(task="ner", model_binary="model") | under("model", MODEL) | COMPONENTS
# Each case has its files, and then the folders of the model and of its tokenizer.
CLEAR = {
    "plain": (MODEL | TOKENIZER, ".", "."),
    "final model": (FINAL | TOKENIZER | RUN, ".", "."),
    "final model apart": (under("final", FINAL | TOKENIZER) | RUN, "final", "final"),
    "one checkpoint": (checkpoint(5, model=MODEL | TOKENIZER), "checkpoint-5", "checkpoint-5"),
    "best checkpoint": (RUN | TOKENIZER, "checkpoint-9", "."),
    "newest state": (
        checkpoint(9, "checkpoint-9") | checkpoint(10, "C:\\out\\checkpoint-10"),
        "checkpoint-10",
        None,
    ),
    "state at the top": (
        under("checkpoint-1", MODEL) | under("checkpoint-2", MODEL) | state("/a/checkpoint-1/"),
        "checkpoint-1",
        None,
    ),
    "interrupted save": (RUN | under("checkpoint-11", CONFIG), "checkpoint-9", None),
    "config at the top": (RUN | CONFIG | TOKENIZER, "checkpoint-9", "."),
    "enclosed": (under("a/b", RUN | TOKENIZER) | {"README.md": ""}, "a/b/checkpoint-9", "a/b"),
    "parts apart": (under("model", MODEL) | under("tokenizer", TOKENIZER), "model", "tokenizer"),
    "litter": (
        under("a", MODEL) | under("__MACOSX/a", MODEL) | under(".old", MODEL) | {"._x.pt": ""},
        "a",
        None,
    ),
    "other formats": (under("pt", MODEL) | under("onnx", CONFIG | {"a.onnx": ""}), "pt", None),
    "adapter": (adapter(), ".", None),
    "adapter's checkpoint": (checkpoint(5, model=adapter()) | TOKENIZER, "checkpoint-5", "."),
    "one snapshot": (snapshot("a1"), *["models--org--name/snapshots/a1"] * 2),
    "main snapshot": (
        snapshot("a1") | snapshot("b2") | {"models--org--name/refs/main": "b2\n"},
        *["models--org--name/snapshots/b2"] * 2,
    ),
    "mlflow": (MLFLOW, "model", "components/tokenizer"),
    "older mlflow": (
        mlflow() | under("pipeline", MODEL) | COMPONENTS,
        "pipeline",
        "components/tokenizer",
    ),
    "mlflow's store": (
        under("mlruns/0/models/m-1/artifacts", MLFLOW),
        "mlruns/0/models/m-1/artifacts/model",
        "mlruns/0/models/m-1/artifacts/components/tokenizer",
    ),
    "mlflow adapter": (mlflow(peft_adaptor="peft") | under("peft", adapter()), "peft", None),
    "mlflow sentences": (
        mlflow("sentence_transformers") | under("model.sentence_transformer", MODEL | TOKENIZER),
        *["model.sentence_transformer"] * 2,
    ),
    "timm": (MODEL | {"config.json": json.dumps(TIMM)}, ".", None),
}
SEVERAL = "several models, and nothing there says which to serve: "
UNCLEAR = {
    "no best": (checkpoint(1) | checkpoint(2), SEVERAL + "checkpoint-1, checkpoint-2"),
    "best is gone": (checkpoint(2, "checkpoint-1") | checkpoint(3, "checkpoint-1"), SEVERAL),
    "an earlier run": (checkpoint(5, "checkpoint-5", loss=0.1) | RUN, SEVERAL),
    "two runs": (under("a", RUN) | under("b", RUN), "a/checkpoint-9, b/checkpoint-10"),
    "a base": (under("base", MODEL) | RUN, SEVERAL + "base, checkpoint-10, checkpoint-9"),
    "merged": (under("merged", MODEL) | under("lora", adapter()), SEVERAL + "lora, merged"),
    "snapshots": (snapshot("a1") | snapshot("b2"), "snapshots/a1, models--org--name/snapshots/b2"),
    "a part": (
        under("text_encoder", MODEL) | {"unet/diffusion_pytorch_model.safetensors": ""},
        "in text_encoder, but also other weights in unet",
    ),
    "no config": (TOKENIZER | {"model.safetensors": ""}, "has weights, but no config.json"),
    "no adapter's config": ({"adapter_model.safetensors": ""}, "no adapter_config.json"),
    "older sentences": (
        {"modules.json": "[]"} | under("0_Transformer", MODEL),
        "sentence-transformers model with no config.json",
    ),
    "mlflow reference": (mlflow(source_model_name="org/bert"), "only refers to org/bert"),
    "mlflow's folder": (mlflow(model_binary="model"), "'model', which is not in the model"),
    "mlflow outside": (mlflow(model_binary=".."), "'..', which is not in the model"),
    "broken MLmodel": ({"MLmodel": "flavors: ["}, "MLmodel is not valid YAML"),
    "empty MLmodel": ({"MLmodel": ""}, "MLmodel is empty"),
}


@pytest.mark.parametrize(("files", "model", "tokenizer"), CLEAR.values(), ids=CLEAR)
def test_a_clear_choice_is_taken_and_packaged_with_no_warning(tmp_path, files, model, tokenizer):
    root = write_tree(tmp_path / "root", files)
    found = find_pretrained(root)
    assert holds_pretrained(root)
    assert (found.model, found.tokenizer) == (root / model, tokenizer and root / tokenizer)
    assert model == "." or str(found.model) in found.note
    assert package_tarball(root, tmp_path / "model.tar.gz").warnings == ()


@pytest.mark.parametrize(("files", "message"), UNCLEAR.values(), ids=UNCLEAR)
def test_an_unclear_folder_is_explained(tmp_path, files, message):
    root = write_tree(tmp_path / "root", files | {"notes.txt": ""})
    assert holds_pretrained(root)
    with pytest.raises(ModelError, match=message) as raised:
        find_pretrained(root)
    assert "TorchScript" not in str(raised.value)
    assert package_mar(root, tmp_path / "model.mar").warnings == (str(raised.value),)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config.json": '{"layers": 2}', "model.safetensors": ""},
        {"head.pt": ""} | under("encoder", MODEL),
        under("code", MODEL),
        mlflow("python_function") | under("artifacts/encoder", MODEL),
        mlflow("pytorch", model_data="data") | {"data/model.pt2": ""},
    ],
)
def test_other_models_are_left_to_other_loaders(tmp_path, files):
    assert not holds_pretrained(write_tree(tmp_path, files))


def test_only_what_is_left_out_gets_a_note(tmp_path):
    assert find_pretrained(write_tree(tmp_path, MODEL | TOKENIZER)).note is None
    note = find_pretrained(write_tree(tmp_path, RUN | under("old", MODEL))).note
    assert note.endswith("is used, and not checkpoint-10, checkpoint-9, old.")


@pytest.mark.parametrize(
    ("files", "model", "base"),
    [
        (under("bert", MODEL | TOKENIZER) | under("lora", adapter("org/bert")), "lora", "bert"),
        (
            MLFLOW | mlflow(model_binary="model", peft_adaptor="peft") | under("peft", adapter()),
            "peft",
            "model",
        ),
    ],
)
def test_an_adapter_finds_its_base_in_another_folder(tmp_path, files, model, base):
    found = find_pretrained(write_tree(tmp_path, files))
    assert (found.model, found.base) == (tmp_path / model, tmp_path / base)
    assert found.tokenizer is not None


@pytest.mark.parametrize(
    ("files", "task"),
    [
        (MODEL, None),
        (MLFLOW, "ner"),
        (MODEL | {"config.json": json.dumps(TIMM)}, "image-classification"),
        (
            MODEL | {"config.json": json.dumps(TIMM | {"num_classes": 0})},
            "image-feature-extraction",
        ),
    ],
)
def test_the_task_that_a_folder_states(tmp_path, files, task):
    assert find_pretrained(write_tree(tmp_path, files)).task == task


def test_mlflow_s_processor_and_own_settings(tmp_path):
    files = mlflow(pyfunc={"config": {"top_k": 2}}, model_binary="model") | under("model", MODEL)
    files["components/image_processor/preprocessor_config.json"] = "{}"
    found = find_pretrained(write_tree(tmp_path, files))
    assert found.processor == tmp_path / "components/image_processor"
    assert found.note.endswith("not applied: model_config.")


def test_a_base_that_mlflow_saved_with_the_adapter_s_layers_is_passed_by(tmp_path):
    files = mlflow(model_binary="model", peft_adaptor="peft") | under("peft", adapter())
    files |= under("model", CONFIG | {"model.safetensors": '{"query.base_layer.weight": {}}'})
    assert find_pretrained(write_tree(tmp_path, files)).base is None


def test_a_hub_cache_s_files_are_packaged_once(tmp_path):
    cache = tmp_path / "hub/models--org--name"
    write_tree(cache, {"blobs/0a": "weights"} | under("snapshots/a1", CONFIG))
    (cache / "snapshots/a1/model.safetensors").symlink_to("../../blobs/0a")
    files = package_tarball(cache, tmp_path / "model.tar.gz").files
    assert files == ("snapshots/a1/config.json", "snapshots/a1/model.safetensors")


def test_links_to_one_model_count_once(tmp_path):
    write_tree(tmp_path, checkpoint(5))
    (tmp_path / "latest").symlink_to("checkpoint-5")
    (tmp_path / "circle").symlink_to(".")
    (tmp_path / "loop").symlink_to("loop")
    assert find_pretrained(tmp_path).model == tmp_path / "checkpoint-5"


def test_an_enclosing_folder_hides_no_settings_and_moves_no_script(tmp_path):
    root = write_tree(tmp_path / "root", under("run", RUN | {"model-config.yaml": ""}))
    source = write_tree(tmp_path / "source", {"inference.py": "def model_fn(model_dir): ..."})

    def layout(submitted):
        return find_layout(root, program=None, submit_directory=submitted, scratch=tmp_path)

    assert layout(None).config_file == root / "run/model-config.yaml"
    assert layout(os.fspath(source)).root == root
