"""The Hugging Face backend, whose steps are the default hooks of AWS's Hugging Face toolkit.

Modules that import transformers are themselves imported only when a model needs them.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sageserve.backends.codecs.bodies import BY_LINE
from sageserve.backends.huggingface import bodies, media
from sageserve.backends.huggingface.loading.loader import load_pipeline
from sageserve.backends.huggingface.pipeline_caller import PipelineCaller, without_reply_limit
from sageserve.backends.huggingface.runner import SMALL_WORK
from sageserve.backends.huggingface.tasks.catalog import is_pipeline, task_name
from sageserve.backends.huggingface.tasks.generation import Generation
from sageserve.backends.huggingface.tasks.interface import SpeedupLimits
from sageserve.backends.huggingface.tasks.pass_through import PassThroughTask
from sageserve.backends.interface import ModelBackend, ModelSetup, Runtime
from sageserve.backends.pytorch.placement import worker_device
from sageserve.backends.replies import make_reply
from sageserve.backends.request import Reply, Request
from sageserve.config.media_types import best_offer, format_of
from sageserve.models import source
from sageserve.models.formats import loads_by_itself
from sageserve.models.huggingface.pretrained import holds_pretrained
from sageserve.protocol.frames import INVOCATIONS
from sageserve.protocol.messages import Capabilities

_JSON = "application/json"


class HuggingFaceBackend(ModelBackend):
    """Serves a `save_pretrained` folder through a transformers pipeline."""

    @staticmethod
    def recognizes(setup: ModelSetup) -> bool:
        """Unless the user chooses, take only a model that the PyTorch backend could not serve."""
        if setup.settings.toolkit:
            return setup.settings.toolkit == "huggingface"
        script = Path(getattr(setup.script, "__file__", None) or "")
        has_our_alias = hasattr(sys.modules.get(source.HUGGINGFACE), "IS_SAGESERVE")
        if has_our_alias and holds_pretrained(setup.model_dir) and source.needs_huggingface(script):
            return True
        if setup.has_hook("model_fn"):
            return False
        return holds_pretrained(setup.model_dir) and not loads_by_itself(setup.model_dir)

    @staticmethod
    def load_model(setup: ModelSetup) -> Any:
        device = worker_device(setup.gpu_id)
        return load_pipeline(
            setup.model_dir, setup.settings, device, setup.adapter_base, setup.memory_per_copy
        )

    def __init__(self, setup: ModelSetup, model: Any) -> None:
        """Find the model's task, and try it unless a script loads the model or calls it."""
        super().__init__(setup, model)
        self._settings = settings = setup.settings
        weights = getattr(getattr(model, "model", None), "dtype", None)
        dtype = str(weights).removeprefix("torch.") if weights else None
        self.capabilities = Capabilities(task=task_name(model), dtype=dtype)
        # A script's own code hands its input to the pipeline, which would open any URL or path.
        is_safe = settings.allow_urls or (is_pipeline(model) and not setup.script_predicts)
        self._refuses_locations = not is_safe and (
            media.takes_media(model) or media.holds_media_pipeline(setup, model)
        )
        self._columns = bodies.NO_COLUMNS
        if setup.script_predicts:
            setup.replace_forward(model)
            return

        settings = without_reply_limit(settings) if setup.has_hook("output_fn") else settings
        self._caller = caller = PipelineCaller(model, settings, setup.public_name)
        if not isinstance(task := caller.task, PassThroughTask):
            self._columns = bodies.Columns(task.parts, {"parameters", *task.parameter_types})
        setup.replace_forward(model)
        # Packing needs the model's own layers. A quantized runtime gets its inputs singly, since
        # it may scale them together.
        runtime = _runtime_of(model)
        if runtime is None or runtime.is_exact:
            task.prove_grouping(SpeedupLimits() if runtime else _speedup_limits(setup))
        shares_steps = isinstance(task, Generation) and task.steps is not None
        if reason := task.ungroupable_reason:
            self.unfused_warning = f"A batch's requests run one by one, because {reason}."
        if not setup.has_hook("model_fn"):
            caller.try_model()
        batch_tokens = task.batch_tokens if setup.may_batch_by_default and not setup.script else 0
        fuses = not reason and (setup.batch_size > 1 or batch_tokens > 0)
        self.capabilities = replace(
            self.capabilities,
            batch_mode="list" if fuses else "loop",
            fuses_batches=fuses,
            batch_tokens=batch_tokens,
            supports_cancel=is_pipeline(model),
            # With one of these hooks, the script decides the shape of requests and replies.
            routes=(INVOCATIONS,) if setup.has_hook("input_fn", "output_fn") else caller.routes,
            grouping=task.grouping,
            generates_text=isinstance(task, Generation) and not setup.has_hook("output_fn"),
            shares_steps=shares_steps,
            example=None if setup.has_hook("input_fn") else caller.example(),
        )

    def check_accept(self, request: Request) -> None:
        if request.route == INVOCATIONS:
            default = self._settings.default_accept
            best_offer(request.accept_or(default), default, bodies.REPLY_TYPES)

    def decode(self, request: Request) -> Any:
        if request.route != INVOCATIONS:  # The other routes speak JSON, in any charset.
            _, _, parameters = (request.content_type or "").partition(";")
            return bodies.decode(request.body or b"{}", f"{_JSON};{parameters}", self._settings)
        data = bodies.decode(request.body, request.content_type, self._settings, self._columns)
        if self._refuses_locations:
            media.refuse_locations(data)
        if self._settings.batch_transform and format_of(request.content_type or "") not in BY_LINE:
            request.mark_as_one_record()
        return data

    def group(self, inputs: dict[Request, Any]) -> Iterator[dict[Request, Any]]:
        """Run the small requests together and first, so that none waits for a large one."""
        if len(inputs) == 1:
            yield inputs
            return
        sizes = {request: self._caller.size(data, request) for request, data in inputs.items()}
        if small := [request for request in inputs if sizes[request] <= SMALL_WORK]:
            yield {request: inputs.pop(request) for request in small}
        for request in sorted(inputs, key=sizes.__getitem__):
            yield {request: inputs.pop(request)}

    def predict(self, inputs: list[Any]) -> Sequence[Any]:
        return self._caller.predict(inputs)

    def encode(self, request: Request, prediction: Any) -> Reply:
        default = self._settings.default_accept
        accept = request.accept_or(default) if request.route == INVOCATIONS else _JSON
        body, content_type = bodies.encode(prediction, accept, default, request.is_one_record)
        return make_reply(request, body, content_type)


def _runtime_of(pipeline: Any) -> Runtime | None:
    forward = getattr(getattr(pipeline, "model", None), "forward", None)
    return getattr(forward, "runtime", None)


def _speedup_limits(setup: ModelSetup) -> SpeedupLimits:
    """Say what the task may do for speed. These hooks get the model, and could see its calls."""
    if setup.has_hook("model_fn", "model_warmup_fn", "stream_fn"):
        return SpeedupLimits()
    from sageserve.backends.huggingface.loading.dtype import room_for_weights

    # On a multi-model endpoint, a copy of the weights would take the place of other models.
    room = 0 if setup.settings.multi_model else room_for_weights(setup.memory_per_copy)
    return SpeedupLimits(
        may_change_calls=True,
        room=room,
        memory=setup.memory_per_copy,
        workers=setup.workers_per_copy,
    )
