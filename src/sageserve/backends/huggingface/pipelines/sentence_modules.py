"""Reads a sentence-transformers folder, and refuses one whose vectors we could not reproduce.

Every key of every file is either followed or known to leave the library's vector as it is.
"""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers.utils.versions import require_version

from sageserve.errors import ModelError
from sageserve.models.huggingface.file_names import MODULES

TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"  # What the modules read and write.

_KNOWN_VERSION = [6, 3]  # The release of sentence-transformers whose keys are known here.
_LIBRARY_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each task of the transformer, the names of its output in transformers and in the library.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", TOKENS),
    "sequence-classification": ("logits", "scores"),
}
_CHAT_FORMATS = ("flat", "structured")
_LENGTH_OPTIONS = ("padding", "truncation", "max_length", "return_tensors")
# These options of `from_pretrained` leave a vector as it is, apart from its rounding.
_HARMLESS_OPTIONS = (
    "trust_remote_code",
    "add_pooling_layer",
    "attn_implementation",
    "dtype",
    "torch_dtype",
)
_ROUTING = {"module_input_name": [TOKENS, SENTENCE], "module_output_name": [TOKENS, SENTENCE, None]}

# Each pooling mode, with its key in older files. Those files join several modes in this order.
# A pooling gets the vectors of the tokens, and their positions counted from 1.
_POOLINGS: dict[str, tuple[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", lambda tokens, _: tokens[0]),
    "max": ("max_tokens", lambda tokens, _: tokens.amax(0)),
    "mean": ("mean_tokens", lambda tokens, _: tokens.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t, _: t.sum(0) / len(t) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda tokens, places: places @ tokens / places.sum()),
    "lasttoken": ("lasttoken", lambda tokens, _: tokens[-1]),
}


class UnsupportedSetting(ModelError):
    """A folder has something that only sentence-transformers itself can follow."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"This sentence-transformers model has {what}, which needs that library itself. Add it "
            "to code/requirements.txt, and return SentenceTransformer(model_dir).encode from "
            "model_fn, with SAGESERVE_TOOLKIT=huggingface."
        )
        self.what = what


class LibrarySettings(NamedTuple):
    """The defaults of `encode` that were saved with a model."""

    prompts: dict[str, str]
    default_prompt: str
    dimensions: int | None


class TextSettings(NamedTuple):
    """How a model's texts become tokens."""

    max_length: int | None
    lowercases: bool
    adds_special_tokens: bool
    chat_format: str | None  # With one, a text is a user's message and a prompt the system's.
    template_options: dict[str, Any]


class SentenceModule(NamedTuple):
    """One module after the transformer. It gets its input and the number of the prompt's tokens."""

    reads: str
    writes: str
    run: Callable[[torch.Tensor, int], torch.Tensor]
    needs_all_tokens: bool = False  # Otherwise the first token's vector is enough for it.
    normalizes: bool = False


def library_config(folder: Path) -> dict[str, Any]:
    """Read the settings that sentence-transformers has saved, if there are any."""
    return _read(folder / _LIBRARY_FILE)


def read_library_settings(folder: Path, model_type: str = "SentenceTransformer") -> LibrarySettings:
    config = library_config(folder)
    saved = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    prompts = {"query": "", "document": ""} | saved
    choices = {"model_type": [model_type], "default_prompt_name": [None, *prompts]}
    free = {"__version__", "prompts", "similarity_fn_name", "truncate_dim", "requirements"}
    free |= {"activation_fn", "keep_in_fp32_modules"}
    if not _is_from_later_version(config):  # The library ignores any other key in this file.
        free = config.keys() - choices.keys()
    _check(config, _LIBRARY_FILE, free, choices)
    for package, wanted in (config.get("requirements") or {}).items():
        _require(package, wanted.get("specifier", "") if isinstance(wanted, dict) else wanted)
    default_prompt = prompts.get(config.get("default_prompt_name") or "", "")
    dimensions = _count(config.get("truncate_dim"), _LIBRARY_FILE)
    return LibrarySettings(prompts, default_prompt, dimensions)


def read_text_settings(folder: Path, task: str = "feature-extraction") -> TextSettings:
    """Read how texts become tokens, for a model whose transformer has this task."""
    method_output, module_output = _OUTPUTS[task]
    forward = {"method": "forward", "method_output_name": method_output}
    file = next((name for name in _TRANSFORMER_FILES if _read(folder / name)), "")
    config = _read(folder / file)
    tokenizer = config.pop("tokenizer_args", config.pop("processor_kwargs", None)) or {}
    _check(tokenizer, file, free=("model_max_length", "trust_remote_code", "padding_side"))
    for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _check(config.pop(name, None) or {}, file, free=_HARMLESS_OPTIONS)
    chats = [forward | {"format": name} for name in _CHAT_FORMATS]
    modalities = config.pop("modality_config", {"text": forward})
    _check(modalities, file, choices={"text": [forward], "message": chats})
    chat_format = modalities.get("message", {}).get("format")
    text, template_options = _read_processing(config.pop("processing_kwargs", None) or {}, file)
    if chat_format:
        _check(text, file, free=("max_length", "padding", "truncation"))
    unused_by_encode = ("query_length", "document_length", "query_expansion")
    _check(
        config,
        file,
        free=("max_seq_length", "do_lower_case", "unpad_inputs", "backend", *unused_by_encode),
        choices={
            "transformer_task": [task],
            "module_output_name": [module_output],
            "tokenizer_name_or_path": [None],
        },
    )
    limit = text.get("max_length") or tokenizer.get("model_max_length")
    return TextSettings(
        _count(limit or config.get("max_seq_length"), file),
        bool(config.get("do_lower_case")),
        text.get("add_special_tokens", True),
        chat_format,
        template_options,
    )


def read_modules(folder: Path) -> list[SentenceModule]:
    """Build the modules that follow the transformer. They compute in float32 on the CPU."""
    builders = {"Pooling": _pooling, "Dense": _dense, "Normalize": _normalize}
    modules: list[SentenceModule] = []
    written = {TOKENS}
    for index, entry in enumerate(json.loads((folder / MODULES).read_bytes())):
        library, _, rest = entry["type"].partition(".")
        kind = rest.rpartition(".")[2] if library == "sentence_transformers" else ""
        path = folder / entry["path"]
        if (index, kind, path) == (0, "Transformer", folder):
            continue
        if index == 0 or kind not in builders:
            raise UnsupportedSetting(entry["type"])
        module = builders[kind](path)
        if module.reads not in written:
            raise UnsupportedSetting(f"a {kind} module before its pooling")
        written.add(module.writes)
        modules.append(module)
    if not any((each.reads, each.writes) == (TOKENS, SENTENCE) for each in modules):
        raise UnsupportedSetting("no pooling")
    return modules


def activation_named(name: str) -> torch.nn.Module:
    """Make one of torch's activations by its full name. Any other name would run a model's code."""
    kind = getattr(torch.nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.nn.") and isinstance(kind, type)):
        raise UnsupportedSetting(f"the activation {name}")
    activation: torch.nn.Module = kind()
    return activation


def _is_from_later_version(config: dict[str, Any]) -> bool:
    versions = config.get("__version__")
    version = str(versions.get("sentence_transformers")) if isinstance(versions, dict) else ""
    return [int(number) for number in re.findall(r"\d+", version)[:2]] > _KNOWN_VERSION


def _read_processing(config: dict[str, Any], file: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options of the tokenizer and of the chat template from `processing_kwargs`."""
    _check(config, file, free=("text", "common", "chat_template", "image", "audio", "video"))
    text, common = config.get("text") or {}, config.get("common") or {}
    usual = {"padding": [True, "longest"], "truncation": [True, "longest_first"]}
    _check(text, file, free=("max_length", "add_special_tokens"), choices=usual)
    _check(common, file, choices=usual | {"return_tensors": ["pt"]})
    template = config.get("chat_template") or {}
    _check(template, file, free=template.keys() - _LENGTH_OPTIONS)
    return text, template


def _pooling(folder: Path) -> SentenceModule:
    config = json.loads((folder / "config.json").read_bytes())
    older = {mode: f"pooling_mode_{key}" for mode, (key, _) in _POOLINGS.items()}
    sizes = ("embedding_dimension", "word_embedding_dimension")
    _check(config, folder.name, free=(*sizes, "pooling_mode", "include_prompt", *older.values()))
    modes = config.get("pooling_mode") or [mode for mode in older if config.get(older[mode])]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in modes:
        _check({"pooling_mode": mode}, folder.name, choices={"pooling_mode": list(_POOLINGS)})

    def pool(tokens: torch.Tensor, prompt_length: int) -> torch.Tensor:
        skipped = 0 if config.get("include_prompt", True) else prompt_length
        tokens = tokens[skipped:] if skipped < len(tokens) else torch.zeros_like(tokens[:1])
        positions = torch.arange(len(tokens), dtype=tokens.dtype) + skipped + 1
        return torch.cat([_POOLINGS[mode][1](tokens, positions) for mode in modes])

    takes_first = modes == ["cls"] and config.get("include_prompt", True)
    return SentenceModule(TOKENS, SENTENCE, pool, needs_all_tokens=not takes_first)


def _dense(folder: Path) -> SentenceModule:
    config = json.loads((folder / "config.json").read_bytes())
    keys = ("in_features", "out_features", "bias", "activation_function", "use_residual")
    _check(config, folder.name, free=keys, choices=_ROUTING)
    activation = activation_named(config.get("activation_function", "torch.nn.Tanh"))
    sizes = config["in_features"], config["out_features"]
    layers = torch.nn.ModuleDict({"activation_function": activation})
    layers["linear"] = torch.nn.Linear(*sizes, config.get("bias", True))
    if config.get("use_residual"):
        is_square = sizes[0] == sizes[1]
        layers["residual"] = torch.nn.Identity() if is_square else torch.nn.Linear(*sizes, False)
    if (file := folder / "model.safetensors").is_file():
        layers.load_state_dict(load_file(file))
    else:
        layers.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))
    layers.requires_grad_(False).eval()

    def project(vectors: torch.Tensor, _: int) -> torch.Tensor:
        result: torch.Tensor = layers["activation_function"](layers["linear"](vectors))
        return result + layers["residual"](vectors) if "residual" in layers else result

    return SentenceModule(*_route(config, folder), project)


def _normalize(folder: Path) -> SentenceModule:
    config = _read(folder / "config.json")
    _check(config, folder.name, choices=_ROUTING)
    reads, writes = _route(config, folder)
    normalizes = reads == SENTENCE
    return SentenceModule(reads, writes, lambda x, _: normalize(x, dim=-1), normalizes=normalizes)


def _route(config: dict[str, Any], folder: Path) -> tuple[str, str]:
    """Return what a layer reads and writes: either the tokens' vectors or the pooled one."""
    reads = config.get("module_input_name", SENTENCE)
    if (config.get("module_output_name") or reads) != reads:
        raise UnsupportedSetting(f"a module_output_name other than its input's in {folder.name}")
    return reads, reads


def _require(package: str, specifier: str) -> None:
    """Check a package that the model requires. The library itself is not one, since we stand in."""
    if package.replace("-", "_") == "sentence_transformers":
        return
    requirement = ("torch" if package == "pytorch" else package) + specifier.replace(" ", "")
    try:
        require_version(requirement)
    except (ImportError, ValueError) as error:
        raise ModelError(
            f"{_LIBRARY_FILE} requires {requirement}. Add that to code/requirements.txt or to "
            f"the image. The cause: {error}"
        ) from None


def _check(
    config: dict[str, Any],
    where: str,
    free: Collection[str] = (),
    choices: dict[str, Any] | None = None,
) -> None:
    """Refuse each key unless it is `free` to have any value, or has one of its `choices`."""
    for key, value in config.items():
        if key not in free and value not in (choices or {}).get(key, ()):
            raise UnsupportedSetting(f'"{key}": {json.dumps(value):.200} in {where}')


def _count(value: Any, file: str) -> int | None:
    if value is None or (isinstance(value, int) and value > 0):
        return value
    raise ModelError(f"{file} gives {value!r:.50} as a length. It must be a whole number above 0.")


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except ValueError as error:
        raise ModelError(f"{file} is not a JSON object: {error}. Save the model again.") from None
