"""Serving a PEFT adapter, such as a LoRA, on its base model.

transformers can load an adapter by itself, but it then misses a head with other labels and added
tokens, and only warns of weights that do not fit. So it is shown a folder without the adapter, and
peft applies that afterwards. That leaves the base's pages unwritten, so adapters share them.
"""

import importlib.util
import math
import re
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface.loading.linked_folder import Files, linked_folder, overlay
from sageserve.backends.huggingface.loading.weights import read_meta_tensors
from sageserve.errors import ModelError
from sageserve.logs.loggers import log
from sageserve.models.files import read_json
from sageserve.models.huggingface.adapter import Adapter
from sageserve.models.huggingface.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, MODULES
from sageserve.models.huggingface.weight_files import files_to_load

_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_PROMPT_TASKS = ("SEQ_CLS", "CAUSAL_LM")  # Other pipelines would mistake virtual tokens for text.
# These kinds need an argument with each call, which no pipeline passes.
_NEED_CALL_ARGUMENTS = ("POLY", "XLORA", "MULTITASK_PROMPT_TUNING")
# These keys of config.json describe the base's files, so an adapter's own copy cannot change them.
_KEYS_OF_BASE = ("vocab_size", "quantization_config", "dtype", "torch_dtype", "auto_map")
# peft adds these parts to the names that the weights have in the base.
_PEFT_PARTS = re.compile(r"^base_model\.(model\.)?|\.(base_layer|token_adapter)(?=\.)")
# With a resized embedding, peft saves a second copy of the layers that it wraps, under these names.
_SECOND_COPY = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")
_HEAD = re.compile(r"(classifier|score|classification_head)(\.out_proj|\.\d+)?\.weight")
_NAME = "default"  # peft's name for a model's only adapter.
_LAYERS_TO_COMPARE = 8
_SHARE_TOLERANCE = 0.3  # A base counts as merged if `_merged_share` is this close to 1.


class AdaptedModel:
    """An adapter with its base: the folder that transformers loads, and the step after that."""

    def __init__(self, adapter: Adapter, base: Path) -> None:
        """Refuse an adapter that cannot be served, before its base is loaded."""
        self._adapter, self._base = adapter, base
        self.task = _TASKS.get(str(adapter.config.get("task_type")))
        self._check_kind()
        files = files_to_load(adapter.folder, ADAPTER_WEIGHTS)
        if not files:
            raise ModelError(
                f"{adapter.folder} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}. Copy that "
                "file from where the adapter was saved, or remove the config."
            )
        # The shapes of the adapter's tensors, by the names that they have in the base.
        tensors = read_meta_tensors(files[0])
        self._shapes = {_PEFT_PARTS.sub("", name): each.shape for name, each in tensors.items()}
        heads = [self._shapes[name] for name in sorted(self._shapes) if _HEAD.fullmatch(name)]
        self._label_count = heads[-1][0] if heads else None
        self._config = self._merged_config()
        self.has_common_base = adapter.own_base is None  # Other adapters may use the same files.

    def supplies(self, weight: str) -> bool:
        """Return whether the adapter has its own value for one of the model's weights."""
        return weight in self._shapes

    def linked_folder(self, base: Files, own: Files) -> AbstractContextManager[Path]:
        """Join the base's files and the adapter's settings in a folder for transformers."""
        if self._label_count or self.task not in (None, "feature-extraction"):
            # The base may give embeddings, but the adapter has another task.
            base = {name: path for name, path in base.items() if name != MODULES}
        config = dict(self._config)
        if (config.get("pad_token_id") or 0) >= config.get("vocab_size", math.inf):
            config["pad_token_id"] = None  # This token exists only once the embedding has grown.
        return linked_folder(overlay(base, own), self._base, config)

    def apply(self, pipeline: Any) -> Any:
        """Put the adapter into the pipeline from `linked_folder`, and return its `PeftModel`."""
        model, tokenizer = pipeline.model, pipeline.tokenizer
        self._resize_embeddings(model, tokenizer)
        if tokenizer is not None and getattr(model.config, "pad_token_id", 0) is None:
            model.config.pad_token_id = tokenizer.pad_token_id  # An adapter does not record it.
        wrapper = self._load_weights(model)
        if wrapper.active_peft_config.is_prompt_learning:
            _add_virtual_tokens(pipeline, wrapper)
        else:
            self._check_not_merged(model)
            _drop_replaced_layers(model)
        return wrapper

    def _check_not_merged(self, model: Any) -> None:
        """Refuse a base that is the merged model, or may be and lies where that usually does."""
        share = _merged_share(model)
        fault = (
            f"already include the adapter in {self._adapter.folder}, so that it counts twice. To "
            f"serve the merged model, remove the {ADAPTER_CONFIG} and the adapter_model file."
        )
        if share is not None and abs(share - 1) < _SHARE_TOLERANCE:
            raise ModelError(f"The weights in {self._base} {fault}")
        has_same_head = _has_adapters_head(model)
        if share is not None or has_same_head is False:
            return
        if self._adapter.folder.parent == self._base:
            raise ModelError(
                f"The weights in {self._base} may {fault} To apply the adapter, move its files up."
            )
        if has_same_head:
            log.warning("The weights in %s have the adapter's head, and may %s", self._base, fault)

    def _check_kind(self) -> None:
        folder, config = self._adapter.folder, self._adapter.config
        if importlib.util.find_spec("peft") is None:
            raise ModelError(
                f"{folder} holds an adapter. That needs peft, which is not installed. Add it to "
                "the model's code/requirements.txt, or run `pip install 'sageserve[huggingface]'`."
            )
        if self._base != self._adapter.own_base and (self._base / ADAPTER_CONFIG).is_file():
            raise ModelError(
                f"The base of the adapter in {folder} is {self._base}, which has an adapter too. "
                "Only one can be applied: merge that one first, with merge_and_unload()."
            )
        kind, task = config["peft_type"], config.get("task_type")
        is_misplaced_prompt = config.get("num_virtual_tokens") and task not in _PROMPT_TASKS
        if (
            is_misplaced_prompt
            or kind in _NEED_CALL_ARGUMENTS
            or config.get("alora_invocation_tokens")
        ):
            raise ModelError(
                f"No pipeline can run the {kind} adapter for {task} in {folder}. Load it with peft "
                "in a model_fn in code/inference.py, and call it in a predict_fn."
            )

    def _merged_config(self) -> dict[str, Any]:
        """Return the base's config.json, with the adapter's changes and the labels of its head."""
        base = read_json(self._base / CONFIG)
        own = read_json(self._adapter.folder / CONFIG)
        kinds = [each.get("model_type") for each in (own, base)]
        if all(kinds) and kinds[0] != kinds[1]:
            raise self._misfit(f"its config.json is for {kinds[0]}, and the base is {kinds[1]}")
        config: dict[str, Any] = base | {
            key: value for key, value in own.items() if key not in _KEYS_OF_BASE
        }
        if trained_as := (self._adapter.config.get("auto_mapping") or {}).get("base_model_class"):
            config["architectures"] = [trained_as]
        count = self._label_count
        if count and count != len(config.get("id2label") or ()):
            labels = [f"LABEL_{index}" for index in range(count)]
            config["id2label"] = dict(enumerate(labels))
            config["label2id"] = {label: index for index, label in enumerate(labels)}
            config["problem_type"] = own.get("problem_type")
            config.pop("num_labels", None)
            log.warning(
                "Nothing names the labels of the adapter's head, so they are LABEL_0 and so on. "
                "To name them, save the model's config beside the adapter: "
                "model.config.save_pretrained(folder)."
            )
        return config

    def _resize_embeddings(self, model: Any, tokenizer: Any) -> None:
        """Give the embedding the number of tokens that it had in the training."""
        if tokenizer is None or model.main_input_name != "input_ids":
            return
        embedding = model.get_input_embeddings()
        rows = len(embedding.weight)
        for name, module in model.named_modules(remove_duplicate=False):
            if module is embedding and f"{name}.weight" in self._shapes:
                rows = self._shapes[f"{name}.weight"][0]
        if self._adapter.config.get("trainable_token_indices"):
            rows = max(rows, len(tokenizer))
        if rows != len(embedding.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)

    def _load_weights(self, model: Any) -> Any:
        """Let peft change the model in place, and return the `PeftModel` around it."""
        import peft

        folder, peft_type = str(self._adapter.folder), self._adapter.config["peft_type"]
        if peft_type not in list(peft.PeftType):
            raise ModelError(
                f"The adapter in {folder} has the peft_type {peft_type!r}, which peft "
                f"{peft.__version__} does not know. Use the version of peft that trained it."
            )
        try:
            config = peft.PeftConfig.from_pretrained(folder)
            config.inference_mode = True
            kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type or "", peft.PeftModel)
            # peft's classifiers insist on a head of the adapter's own. One from transformers'
            # `add_adapter` has none, and uses the base's.
            has_head = self._label_count or config.is_prompt_learning or config.modules_to_save
            if config.task_type in ("SEQ_CLS", "TOKEN_CLS") and not has_head:
                kind = peft.PeftModel
            wrapper = kind(model, config)
            options: dict[str, Any] = {"torch_device": "cpu"}
            if renamed := getattr(model, "_checkpoint_conversion_mapping", None):
                options["key_mapping"] = None if config.is_prompt_learning else renamed
            # Unlike `from_pretrained`, this step tells which weights it has not placed.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Found (missing|unexpected) adapter keys")
                result = wrapper.load_adapter(folder, _NAME, **options)
        except KeyError as error:
            raise self._misfit(f"peft {peft.__version__} does not find {error}") from error
        except (ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise self._misfit(f"{' '.join(str(error).split()):.400}") from error
        if not config.is_prompt_learning:
            missing = [key for key in result.missing_keys if _NAME in key.split(".")]
            if extra := [key for key in result.unexpected_keys if not _SECOND_COPY.search(key)]:
                raise self._misfit(f"the model has no place for {extra[0]}")
            if missing:
                raise self._misfit(f"it has no weights for {missing[0]}")
        return wrapper.to(model.device).requires_grad_(False).eval()

    def _misfit(self, reason: str) -> ModelError:
        trained_on = self._adapter.base_name or "a base that it does not name"
        return ModelError(
            f"The adapter in {self._adapter.folder} does not fit the model in {self._base}: "
            f"{reason.rstrip('.')}. It was trained on {trained_on}, "
            f"for {self.task or 'a task that it does not name'}."
        )


def _merged_share(model: Any) -> float | None:
    """Measure how many times a model's own weights contain the update of its LoRA layers.

    Training scripts often save the merged model into the adapter's folder. Projected on the update,
    such weights give 1, and the base's give 0. The result is None for another kind of adapter, and
    for an update that is too small to stand out from the weights.
    """
    from peft.tuners.lora import Linear

    layers: list[Any] = [module for module in model.modules() if type(module) is Linear]
    overlap = update_size = noise = 0.0
    for layer in layers[-_LAYERS_TO_COMPARE:]:
        weight, update = layer.get_base_layer().weight, layer.get_delta_weight(_NAME).float()
        if weight.shape == update.shape and weight.is_floating_point():
            squares = float(update.square().sum())
            overlap += float(torch.sum(weight.float() * update))
            noise += float(weight.float().square().mean()) * squares
            update_size += squares
    is_measurable = update_size > 8 * noise**0.5
    return overlap / update_size if is_measurable else None


def _has_adapters_head(model: Any) -> bool | None:
    """Tell whether the base has the very values of the layers that the adapter replaces, if any."""
    from peft.utils import ModulesToSaveWrapper

    heads = [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]
    pairs = [
        (weight, head.modules_to_save[_NAME].get_parameter(name))
        for head in heads
        for name, weight in head.original_module.named_parameters()
    ]
    return all(torch.equal(base, own.to(base)) for base, own in pairs) if pairs else None


def _drop_replaced_layers(model: Any) -> None:
    """Put each layer that the adapter replaces whole in the place of peft's wrapper around it.

    The wrapper also holds the base's layer, which for a new head is random and so not shared.
    """
    from peft.utils import ModulesToSaveWrapper

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, ModulesToSaveWrapper):
                setattr(parent, name, child.modules_to_save[_NAME])


def _add_virtual_tokens(pipeline: Any, wrapper: Any) -> None:
    """Make a pipeline run a prompt-tuning adapter, which works outside the model's layers."""
    model, config = pipeline.model, wrapper.active_peft_config
    if config.task_type == "CAUSAL_LM":
        # peft swaps this method in during each `generate`. The swap must last, since the end of one
        # generation would otherwise undo it for another that is paused.
        model.prepare_inputs_for_generation = wrapper.prepare_inputs_for_generation
    else:
        pipeline.model = wrapper
    if getattr(model.config, "max_position_embeddings", None):
        model.config.max_position_embeddings -= config.num_virtual_tokens
    pipeline.tokenizer.model_max_length -= config.num_virtual_tokens
