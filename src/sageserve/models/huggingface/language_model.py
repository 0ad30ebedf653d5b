"""Tells from a model's files, without transformers, whether it is a causal language model."""

from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models.files import present, read_json
from sageserve.models.formats import loads_by_itself
from sageserve.models.huggingface.adapter import find_adapter
from sageserve.models.huggingface.file_names import CONFIG, MODULES
from sageserve.models.huggingface.pretrained import find_pretrained, holds_pretrained
from sageserve.models.layout.contents import Layout

CLASS_ENDINGS = ("ForCausalLM", "GPT2LMHeadModel")


def is_language_model(layout: Layout, settings: Settings) -> bool:
    """Whether a model will be served for text-generation with no code of the user's.

    `settings` are the model's own. A worker explains whatever is wrong with the files.
    """
    has_code = layout.script or settings.handler_for(layout.native_handler) is not None
    if has_code or settings.toolkit == "pytorch":
        return False
    folder = layout.pretrained or layout.root
    is_chosen = settings.toolkit or layout.pretrained
    if not (holds_pretrained(folder) and (is_chosen or not loads_by_itself(folder))):
        return False
    try:
        found = find_pretrained(folder)
        adapter = find_adapter(found)
    except ModelError:
        return False
    if task := settings.hf_task or found.task:
        return task == "text-generation"
    if adapter and (kind := adapter.config.get("task_type")):
        return bool(kind == "CAUSAL_LM")
    base = (adapter.own_base or layout.adapter_base) if adapter else None
    classes = read_json((base or found.model) / CONFIG).get("architectures")
    is_causal = isinstance(classes, list) and any(str(c).endswith(CLASS_ENDINGS) for c in classes)
    return is_causal and not present(found.model, MODULES)
