"""Serves a sentence-transformers folder without that library."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import Pipeline

from sageserve.backends.huggingface.own_pipelines import OwnPipeline
from sageserve.errors import ModelError

Step = Callable[[torch.Tensor], torch.Tensor]


def _weighted_mean(tokens: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(tokens) + 1, dtype=tokens.dtype)
    return weights @ tokens / weights.sum()


# Each pooling mode, with its key in older files. Those files join several modes in this order.
_POOLINGS: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda tokens: tokens[0]),
    "max": ("max_tokens", lambda tokens: tokens.amax(0)),
    "mean": ("mean_tokens", lambda tokens: tokens.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda t: t.sum(0) / len(t) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda tokens: tokens[-1]),
}


class SentenceEmbeddings(OwnPipeline, Pipeline):  # type: ignore[misc]
    """Makes one vector for each text, by the steps that the folder's modules.json lists."""

    def __init__(self, *, model: Any, tokenizer: Any, **parts: Any) -> None:
        folder = Path(model.name_or_path)
        self._steps = _read_steps(folder)
        config = _read(folder / "sentence_bert_config.json")
        positions = getattr(model.config, "max_position_embeddings", -1)
        limit = min(limit for limit in (tokenizer.model_max_length, positions) if limit > 0)
        self.max_length = config.get("max_seq_length") or limit
        self._lowercases = config.get("do_lower_case", False)
        config = library_config(folder)
        self.prompts = config.get("prompts") or {}
        self._default_prompt = self.prompts.get(config.get("default_prompt_name"), "")
        self._dimensions = config.get("truncate_dim")
        super().__init__(model=model, tokenizer=tokenizer, **parts)

    def prompt_for(self, prompt: str | None, prompt_name: str | None) -> str:
        """Return the text that goes before each input of a call with these parameters."""
        if prompt is not None:
            return prompt
        if prompt_name is not None and prompt_name not in self.prompts:
            raise ValueError(f"prompt_name must be one of {list(self.prompts)}")
        return str(self.prompts.get(prompt_name, self._default_prompt) or "")

    def _sanitize_parameters(
        self, prompt: str | None = None, prompt_name: str | None = None, **rest: Any
    ) -> tuple[Any, Any, Any]:
        rest.pop("truncation", None)  # sentence-transformers always cuts a long text.
        if (rest.get("truncate_dim") or 0) < 0:
            raise ValueError("truncate_dim must be at least 1")
        return {"prompt": self.prompt_for(prompt, prompt_name)}, {}, rest

    def preprocess(self, text: Any, prompt: str) -> Any:
        if not isinstance(text, str):
            raise TypeError("inputs must be a text or a list of texts")
        text = (prompt + text).lower() if self._lowercases else prompt + text
        cut = {"truncation": True, "max_length": self.max_length}
        return self.tokenizer(text.strip(), **cut, return_attention_mask=True, return_tensors="pt")

    def _forward(self, inputs: Any) -> Any:
        return {"tokens": self.model(**inputs)[0], "mask": inputs["attention_mask"]}

    def postprocess(
        self, outputs: Any, normalize_embeddings: bool = False, truncate_dim: int | None = None
    ) -> Any:
        vector = outputs["tokens"][0][outputs["mask"][0].bool()].float()
        for step in self._steps:
            vector = step(vector)
        vector = vector[: truncate_dim or self._dimensions]
        return (_normalize(vector) if normalize_embeddings else vector).tolist()


def library_config(folder: Path) -> dict[Any, Any]:
    """Read the settings that sentence-transformers has saved, if there are any."""
    return _read(folder / "config_sentence_transformers.json")


def _read_steps(folder: Path) -> list[Step]:
    """Build the steps after the transformer: one pooling, then any dense or normalizing layers."""
    steps: list[Step] = []
    for index, module in enumerate(json.loads((folder / "modules.json").read_bytes())):
        library, _, rest = module["type"].partition(".")
        kind = rest.rpartition(".")[2] if library == "sentence_transformers" else None
        path = folder / module["path"]
        if (index, kind) == (1, "Pooling"):
            steps.append(_pooling(path / "config.json"))
        elif index > 1 and kind in ("Dense", "Normalize"):
            steps.append(_dense(path) if kind == "Dense" else _normalize)
        elif (index, kind, path) != (0, "Transformer", folder):
            raise _unsupported(module["type"])
    if not steps:
        raise _unsupported("no pooling")
    return steps


def _pooling(file: Path) -> Step:
    config = json.loads(file.read_bytes())
    if not config.get("include_prompt", True):
        raise _unsupported("a pooling that leaves out the prompt")
    older = [mode for mode, (key, _) in _POOLINGS.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or older or "mean"
    poolings = [_POOLINGS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)]
    return lambda tokens: torch.cat([pool(tokens) for pool in poolings])


def _dense(folder: Path) -> Step:
    config = json.loads((folder / "config.json").read_bytes())
    activation = config["activation_function"]
    if not activation.startswith("torch.nn.") or config.get("use_residual"):
        raise _unsupported(f"the layer in {folder.name}")
    if (file := folder / "model.safetensors").is_file():
        weights = load_file(file)
    else:
        weights = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    layer.load_state_dict({name.removeprefix("linear."): each for name, each in weights.items()})
    activate = getattr(torch.nn, activation.rpartition(".")[2])()
    return torch.nn.Sequential(layer, activate).requires_grad_(False).eval()


def _normalize(vector: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(vector, dim=0)


def _read(file: Path) -> dict[Any, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"This sentence-transformers model has {what}, which needs that library itself. Add it to "
        "code/requirements.txt, and return SentenceTransformer(model_dir).encode from model_fn, "
        "with SAGESERVE_TOOLKIT=huggingface."
    )
