"""The default model_fn: loads a pipeline, and refuses one that could only answer nonsense.

Modules that import transformers are imported only once it is known to work.
"""

import contextlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface import kernels
from sageserve.backends.huggingface.encoding import fused
from sageserve.backends.huggingface.loading.linked_folder import files_of, linked_folder
from sageserve.backends.huggingface.tasks.catalog import TASK_ALIASES
from sageserve.config.model_yaml import BASE_KEY
from sageserve.config.settings import Settings
from sageserve.errors import NEEDS_TRANSFORMERS, ModelError, SageserveError
from sageserve.logs.loggers import log
from sageserve.models.files import final_component, name_some, present, read_json
from sageserve.models.huggingface import download
from sageserve.models.huggingface.adapter import Adapter, find_adapter, is_hub_id
from sageserve.models.huggingface.damage import naming_damage
from sageserve.models.huggingface.download import Source
from sageserve.models.huggingface.file_names import (
    ADAPTER_WEIGHTS,
    CONFIG,
    TOKENIZER_FILES,
    WHOLE_TOKENIZER,
)
from sageserve.models.huggingface.pretrained import Pretrained, find_pretrained, is_timm
from sageserve.models.huggingface.weight_files import (
    files_to_load,
    only_onnx_weights,
    unread_weights,
)

if TYPE_CHECKING:
    from sageserve.backends.huggingface.loading.adapters import AdaptedModel
    from sageserve.backends.huggingface.loading.weights import LoadReport

_ADD_PACKAGE = "Add the missing package to code/requirements.txt or to the image"


def load_pipeline(
    folder: Path,
    settings: Settings,
    device: torch.device,
    adapter_base: Path | None = None,
    memory: int | None = None,
    **options: Any,
) -> Any:
    """Load the pipeline of the model in or below a folder, or raise a `ModelError` with advice.

    `adapter_base` is the base that the server has downloaded, and `memory` the bytes that it has
    for one copy of the model. Without a server, the base is downloaded and the memory estimated.
    `options` go to transformers' `pipeline`, where they win over ours.
    """
    found = find_pretrained(folder)
    if importlib.util.find_spec("transformers") is None:
        raise ModelError(f"{folder} holds a Hugging Face model. {NEEDS_TRANSFORMERS}")
    loader = _Loader(settings, download.trusts_remote_code(settings), device, memory, options)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The workers already use all cores.
    adapter = find_adapter(found)
    if adapter is None and (file := only_onnx_weights(found.model)):
        return loader.load_onnx_model(found, file)
    if adapter is None:
        return loader.load_whole_model(found)
    _warn_of_other_base(adapter, settings)
    base = adapter.own_base or adapter_base
    base = base or _fetch_base(adapter.base_source(settings), loader.trusts_code)
    return loader.load_with_adapter(found, adapter, base)


@dataclass(frozen=True)
class _Loader:
    """The options of one load, and its steps."""

    settings: Settings
    trusts_code: bool
    device: torch.device
    memory: int | None
    options: dict[str, Any]

    def load_whole_model(self, found: Pretrained) -> Any:
        """Load a model that has no adapter."""
        if found.note:
            log.info("%s", found.note)
        place: contextlib.AbstractContextManager[Path] = contextlib.nullcontext(found.model)
        config = _corrected_timm_config(found.model)
        parts = (found.tokenizer, found.processor)
        if config or any(part not in (None, found.model) for part in parts):
            place = linked_folder(files_of(found), found.model, config)
        with naming_damage(found), place as folder, self._explaining_failure(found.model):
            _check_packages(found.model)
            from sageserve.backends.huggingface.loading import task_names, weights

            pipeline, task, report = self._build(folder, found.model, found.task)
            if missing := weights.needed_for(task, report.missing):
                advice = task_names.how_to_name_task(self.settings.hf_task)
                raise ModelError(
                    f"The model's files lack weights that {task} needs, such as {missing[0]}, so "
                    f"its answers would be random. {advice}, to the task that it was trained for."
                )
            weights.check_dropped(report.unexpected, pipeline.model, found.model, task)
        _warn_of_unread(found.model, files_to_load(found.model), pipeline)
        return pipeline

    def load_onnx_model(self, found: Pretrained, file: Path) -> Any:
        """Load a model whose only weights are an ONNX file."""
        log.info("Serving %s with ONNX Runtime, since the model has no weights for torch.", file)
        place = linked_folder(files_of(found), found.model)
        with naming_damage(found), place as folder, self._explaining_failure(found.model):
            _check_packages(found.model)
            import transformers

            from sageserve.backends.huggingface.loading import onnx_weights, task_names

            trust, asked = self.trusts_code, self.settings.hf_task
            config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=trust)
            # A file has its head built in. So one that is saved without any gives only features.
            is_bare = config.architectures == [_base_class_name(config)]
            features = "feature-extraction" if is_bare else None
            task = asked or task_names.infer_task(folder, config.architectures, features)
            task = task_names.main_name(TASK_ALIASES.get(task, task), folder, config)
            model = onnx_weights.build_model(file, config, task, self.device, trust)
            part = "image_processor" if task == "image-classification" else "tokenizer"
            options = {part: str(folder), "trust_remote_code": trust} | self.options
            name = task_names.pipeline_name(task, config, asked)
            pipeline = transformers.pipeline(name, model, **options | {"device": "cpu"})
            self._finish(pipeline, folder, found.model)
        return pipeline

    def load_with_adapter(self, found: Pretrained, adapter: Adapter, base_folder: Path) -> Any:
        """Load a base with an adapter, whose own tokenizer and settings win if it has them."""
        own = found if adapter.folder == found.model else find_pretrained(adapter.folder)
        base = found if base_folder == found.model else find_pretrained(base_folder)
        # The note calls the models in subfolders unused, which is wrong of the adapter or its base.
        if found.note and found.model not in (adapter.folder.parent, base_folder.parent):
            log.info("%s", found.note)
        with naming_damage(own), naming_damage(base), self._explaining_failure(base.model):
            _check_packages(base.model)
            from sageserve.backends.huggingface.loading import merging, weights
            from sageserve.backends.huggingface.loading.adapters import AdaptedModel

            adapted = AdaptedModel(adapter, base.model)
            with adapted.linked_folder(files_of(base), files_of(own)) as folder:
                pipeline, task, report = self._build(folder, base.model, found.task, adapted)
            wrapper = adapted.apply(pipeline)
            # Weights that the base has to spare are no fault, since its head may be another task's.
            needed = weights.needed_for(task, report.missing)
            if missing := [key for key in needed if not adapted.supplies(key)]:
                raise ModelError(
                    f"Neither the adapter in {adapter.folder} nor its base has {missing[0]}, which "
                    f"{task} needs, so the answers would be random. Train the adapter with that "
                    "layer in its modules_to_save, or give it the base that has the layer."
                )
            if self.settings.multi_model:
                reason: str | None = "a multi-model endpoint's adapters share their base"
            else:
                reason = merging.merge(pipeline, wrapper, self.memory)
        log.info(
            "Applied the %s adapter in %s to %s. It is %s.",
            adapter.config["peft_type"],
            adapter.folder,
            base.model,
            f"not merged, since {reason}" if reason else "merged into the weights",
        )
        read = files_to_load(base.model) + files_to_load(adapter.folder, ADAPTER_WEIGHTS)
        _warn_of_unread(found.model, read, pipeline)
        return pipeline

    def _build(
        self,
        folder: Path,
        source: Path,
        stated_task: str | None,
        adapted: "AdaptedModel | None" = None,
    ) -> tuple[Any, str, "LoadReport"]:
        """Return a folder's pipeline, its task, and the report on its weights.

        `source` is where the weights really are, since `folder` may only link to them.
        """
        import transformers

        from sageserve.backends.huggingface.loading import shared_base, task_names, weights

        transformers.logging.disable_progress_bar()  # Progress bars would clutter the log.
        trust, asked = self.trusts_code, self.settings.hf_task
        config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=trust)
        trained_for = adapted.task if adapted else None
        task = asked or stated_task
        task = task or task_names.infer_task(folder, config.architectures, trained_for)
        if task == "text-generation" or fused.is_known(config):
            kernels.bound_caches()
        task = task_names.main_name(task, folder, config)
        name = task_names.pipeline_name(task, config, asked)
        options = self._pipeline_options(config, source)
        if adapted and adapted.has_common_base and self._can_share(config):
            dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
            shared_base.link_mappable_weights(folder, dtype)
        try:
            with weights.recording_load(has_adapter=adapted is not None) as report:
                pipeline = transformers.pipeline(name, str(folder), **options)
        except (TypeError, OSError) as error:  # transformers 4 stumbles over a missing tokenizer.
            is_tokenizers = "tokenization_auto" in traceback.format_exc()
            if is_tokenizers and not ("tokenizer" in options or present(folder, *TOKENIZER_FILES)):
                raise _no_tokenizer(source) from error
            raise
        weights.refuse_wrapped_model(report, source)
        weights.remove_random_pooler(report, pipeline)
        weights.release_files(pipeline.model)
        self._finish(pipeline, folder, source)
        return pipeline, task, report

    def _finish(self, pipeline: Any, folder: Path, source: Path) -> None:
        """Take the last steps that need `folder`, which may be gone after the load."""
        from sageserve.backends.huggingface.pipelines import cross_encoder

        if "tokenizer" not in self.options and _lacks_vocabulary(pipeline.tokenizer, folder):
            raise _no_tokenizer(source)
        cross_encoder.attach_settings(pipeline, folder)
        pipeline.model.name_or_path = pipeline.model.config.name_or_path = str(source)

    def _can_share(self, config: Any) -> bool:
        """Return whether other models could use the very pages of this one's weights."""
        is_quantized = getattr(config, "quantization_config", None)
        return self.settings.multi_model and self.device.type == "cpu" and not is_quantized

    def _pipeline_options(self, config: Any, source: Path) -> dict[str, Any]:
        import transformers

        from sageserve.backends.huggingface.loading.dtype import choose_dtype

        options: dict[str, Any] = {"trust_remote_code": self.trusts_code}
        given = {*self.options, *(self.options.get("model_kwargs") or ())}
        if "device_map" not in given:
            options["device"] = self.device
        if given.isdisjoint(("dtype", "torch_dtype")):
            accepted = inspect.signature(transformers.pipeline).parameters  # 4.56 has renamed it.
            options["dtype" if "dtype" in accepted else "torch_dtype"] = choose_dtype(
                self.settings.weight_dtype, config, files_to_load(source), self.device, self.memory
            )
        return options | self.options

    @contextlib.contextmanager
    def _explaining_failure(self, folder: Path) -> Iterator[None]:
        """Turn a library's exception into a `ModelError` that says what to do."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SageserveError) or is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())
            advice = "Check that it holds all that save_pretrained wrote, for the tokenizer too"
            if "trust_remote_code" in cause and not self.trusts_code:
                advice = "It brings its own code: if you trust that, set HF_TRUST_REMOTE_CODE=true"
                if value := self.settings.hf_trust_remote_code:
                    advice = f"It brings its own code, and HF_TRUST_REMOTE_CODE is {value!r}"
            elif "upgrade torch" in cause:
                advice = "Save its weights as safetensors, or use torch 2.6 or later"
            elif "torchvision::" in cause:
                advice = f"Install the build of torchvision that matches torch {torch.__version__}"
            elif isinstance(error, ImportError):
                advice = _ADD_PACKAGE
            raise ModelError(
                f"transformers cannot load {folder}. {advice}. "
                f"The cause: {type(error).__name__}: {cause:.500}"
            ) from error


def _base_class_name(config: Any) -> object:
    """Return the name of the class that a config's model has without a head."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return MODEL_MAPPING_NAMES.get(config.model_type)


def _no_tokenizer(folder: Path) -> ModelError:
    return ModelError(f"{folder} has no tokenizer. Save it there with tokenizer.save_pretrained.")


def _lacks_vocabulary(tokenizer: Any, folder: Path) -> bool:
    """Return whether transformers 5 has made a tokenizer without files, which knows no word."""
    names = list(getattr(tokenizer, "vocab_files_names", {}).values())
    return bool(names) and not any((folder / name).is_file() for name in (*names, WHOLE_TOKENIZER))


def _corrected_timm_config(folder: Path) -> dict[str, Any] | None:
    """Return a timm config without its second `num_classes`, on which transformers fails."""
    config: dict[str, Any] = read_json(folder / CONFIG)
    arguments = config.get("model_args") if is_timm(config) else None
    if not (isinstance(arguments, dict) and "num_classes" in arguments):
        return None
    config.setdefault("num_classes", arguments.pop("num_classes"))
    return config


def _check_packages(folder: Path) -> None:
    """Name what transformers needs for a model, where its own error would not."""
    import transformers

    version = transformers.__version__
    if not transformers.is_torch_available():
        needs = importlib.metadata.requires("transformers") or []
        wanted = [match[1] for need in needs if (match := re.match(r"torch>=([\d.]+)", need))]
        raise ModelError(
            f"transformers {version} has turned torch off. It needs torch "
            f"{f'{wanted[0]} or later' if wanted else 'in a later version'}, and this is torch "
            f"{torch.__version__}. Use a newer torch, or pin an older transformers in "
            "code/requirements.txt."
        )
    if is_timm(read_json(folder / CONFIG)):
        absent = [name for name in ("timm", "torchvision") if not importlib.util.find_spec(name)]
        if not hasattr(transformers, "TimmWrapperConfig"):
            absent.append("transformers>=4.48")
        if absent:
            raise ModelError(
                f"{folder} holds a timm model, which needs {' and '.join(absent)}. {_ADD_PACKAGE}."
            )


def _fetch_base(base: Source, trusts_code: bool) -> Path:
    """Download an adapter's base where no server has done so, as on stock TorchServe."""
    if base.local_folder:
        return base.local_folder
    try:
        cache = download.choose_cache(Path(tempfile.gettempdir(), f"sageserve-{os.getuid()}"))
        return download.download(base, cache, trusts_code)
    except Exception as error:
        raise base.failure(download.explain(error, base)) from None


def _warn_of_other_base(adapter: Adapter, settings: Settings) -> None:
    """Warn if the user replaces the base that an adapter names with one of another name."""
    if adapter.own_base or not (given := adapter.given_base(settings)):
        return
    trained_on = adapter.base_name
    if given.named_by == BASE_KEY and not (is_hub_id(trained_on) and is_hub_id(given.name)):
        return  # The key is set for this very adapter, and a folder's name says little.
    if trained_on and final_component(trained_on) != final_component(given.name):
        text = "The adapter was trained on %s, but its base here is %s, %s."
        log.warning(text, trained_on, given.named_by, given.name)


def _warn_of_unread(folder: Path, read: list[Path], pipeline: Any) -> None:
    """Name the files of weights that the load has passed by. A model's own code may read any."""
    is_own_code = type(pipeline.model).__module__.startswith("transformers_modules")
    if read and not is_own_code and (unread := unread_weights(folder, read)):
        log.warning(
            "These weights in %s are not loaded: %s. If they are a part of the model, load it "
            "with a model_fn in code/inference.py.",
            folder,
            name_some(unread, folder),
        )
