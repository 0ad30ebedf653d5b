"""The Hugging Face backend, whose steps are the default hooks of AWS's Hugging Face toolkit.

Modules that import transformers are themselves imported only when a model needs them.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sageserve.backends.codecs.bodies import BY_LINE
from sageserve.backends.huggingface import bodies, media
from sageserve.backends.huggingface.calls import PipelineCaller
from sageserve.backends.huggingface.grouping import Grouper, ungroupable_reason
from sageserve.backends.huggingface.loader import load_pipeline
from sageserve.backends.interface import Lines, ModelBackend, ModelSetup, by_record
from sageserve.backends.pytorch.placement import worker_device
from sageserve.backends.replies import make_reply
from sageserve.backends.request import Reply, Request
from sageserve.backends.snapshot import Snapshot
from sageserve.config.media_types import best_offer, format_of
from sageserve.errors import BadRequest
from sageserve.models import source
from sageserve.models.formats import is_pretrained, loads_by_itself
from sageserve.models.pretrained import holds_pretrained
from sageserve.protocol.messages import Capabilities


class HuggingFaceBackend(ModelBackend):
    """Serves a `save_pretrained` folder through a transformers pipeline."""

    @staticmethod
    def recognizes(setup: ModelSetup) -> bool:
        """Unless the user chooses, take only a model that the PyTorch backend could not serve."""
        if setup.settings.toolkit:
            return setup.settings.toolkit == "huggingface"
        script = Path(getattr(setup.script, "__file__", None) or "")
        has_our_alias = hasattr(sys.modules.get(source.HUGGINGFACE), "IS_SAGESERVE")
        if has_our_alias and is_pretrained(setup.model_dir) and source.needs_huggingface(script):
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
        """Find out whether inputs can share the pipeline's calls."""
        super().__init__(setup, model)
        self._settings = setup.settings
        self._caller = PipelineCaller(model, setup.settings)
        # A script's predict_fn hands its input to the pipeline, which would open any URL or path.
        is_exposed = setup.script_predicts and media.takes_media(model)
        self._refuses_locations = is_exposed and not setup.settings.allow_urls
        self._grouper: Grouper | None = None
        if not setup.script_predicts:
            if reason := ungroupable_reason(model):
                self.unfused_warning = f"A batch's requests run one by one, because {reason}."
            else:
                self._grouper = Grouper(model, self._caller)
        fuses = self._grouper is not None and setup.batch_size > 1
        self.capabilities = Capabilities("list" if fuses else "loop", fuses, task=self._caller.task)

    def check_accept(self, request: Request) -> None:
        default = self._settings.default_accept
        best_offer(request.accept_or(default), default, bodies.REPLY_TYPES)

    def decode(self, request: Request) -> Any:
        data = bodies.decode(request.body, request.content_type, self._settings)
        if self._refuses_locations:
            media.refuse_locations(data)
        if self._settings.batch_transform and format_of(request.content_type or "") not in BY_LINE:
            request.mark_as_one_record()
        return data

    def predict(self, inputs: list[Any]) -> Sequence[Any]:
        if len(inputs) == 1 and type(inputs[0]) is Lines:
            return by_record(inputs, self._predict_lines)
        return by_record(inputs, self._predict_each)

    def encode(self, request: Request, prediction: Any) -> Reply:
        default = self._settings.default_accept
        accept = request.accept_or(default)
        body, content_type = bodies.encode(prediction, accept, default, request.is_one_record)
        return make_reply(request, body, content_type)

    def _predict_lines(self, records: list[Any]) -> list[Any]:
        """Predict one request's records. If that is refused, find the record at fault."""
        try:
            return self._predict_each(records)
        except BadRequest:
            return Lines(records).map(self._caller.predict)

    def _predict_each(self, records: list[Any]) -> list[Any]:
        """Return a prediction for each record, from as few calls of the model as pay off."""
        with self._caller.lock:
            calls = self._caller.read_all(records)
            if self._grouper:
                return self._grouper.run(calls)
            # A script's model may reuse its output, so all but the last are copied.
            earlier = [Snapshot(self._caller.run(call)).value for call in calls[:-1]]
            return [*earlier, *map(self._caller.run, calls[-1:])]
