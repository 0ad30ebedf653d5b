"""The default hooks for a `save_pretrained` folder, as AWS's Hugging Face toolkit has them.

Modules that import transformers are themselves imported only when a model needs them.
"""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from sageserve.backends.huggingface import bodies
from sageserve.backends.huggingface.calls import PipelineCaller
from sageserve.backends.huggingface.grouping import Grouper, obstacle_to_joining
from sageserve.backends.huggingface.loader import load_pipeline
from sageserve.backends.pytorch.placement import worker_device
from sageserve.backends.snapshot import Snapshot
from sageserve.config.media_types import READABLE, Format, best_offer, split_media_type
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.models import source
from sageserve.models.formats import is_pretrained, loads_by_itself


def is_for_huggingface(model_dir: Path, options: Settings, script: ModuleType | None) -> bool:
    """Unless the user says so, only a model that the other defaults could not serve."""
    if options.toolkit:
        return options.toolkit == "huggingface"
    if not is_pretrained(model_dir):
        return False
    has_our_alias = hasattr(sys.modules.get(source.HUGGINGFACE), "IS_SAGESERVE")
    if has_our_alias and source.needs_huggingface(Path(getattr(script, "__file__", None) or "")):
        return True
    return not (getattr(script, "model_fn", None) or loads_by_itself(model_dir))


class HuggingFaceBackend:
    """The default model_fn, input_fn, predict_fn and output_fn of one model."""

    def __init__(self, options: Settings, gpu_id: int | None) -> None:
        self._options = options
        self._gpu_id = gpu_id
        self._grouper: Grouper | None = None
        self.task: str | None = None
        self.unsafe_reason: str | None = None  # Why requests cannot share model calls.

    def load(self, model_dir: str) -> Any:
        return load_pipeline(Path(model_dir), self._options, worker_device(self._gpu_id))

    def bind(self, model: Any, *, default_predict: bool, default_loader: bool) -> None:
        self._caller = PipelineCaller(model, self._options)
        self._default_predict = default_predict
        self.task = self._caller.task
        self.unsafe_reason = (
            obstacle_to_joining(model) if default_predict else "the script predicts"
        )
        if not self.unsafe_reason:
            self._grouper = Grouper(model, self._caller)

    def decode(self, body: bytes | bytearray | str, content_type: str | None) -> Any:
        data = bodies.decode(body, content_type, self._options)
        if self._caller.media and not self._default_predict:
            self._caller.media.refuse_places(data)  # The script will hand it to the pipeline.
        return data

    def predict(self, data: Any, model: Any) -> Any:
        if not isinstance(data, bodies.Lines):
            return self.predict_each([data])[0]
        try:
            results = iter(self.predict_each(data))
        except BadRequest:
            return data.map(self._caller.predict)  # This names the record at fault.
        return data.map(lambda _: next(results))

    def predict_each(self, records: list[Any]) -> list[Any]:
        """A prediction for each, from as few model calls as pay off."""
        with self._caller.turns:
            calls = self._caller.read_all(records)
            if self._grouper:
                return self._grouper.run(calls)
            # A script's model may reuse its output, so all but the last are copied.
            earlier = [Snapshot(self._caller.run(call)).value for call in calls[:-1]]
            return [*earlier, *map(self._caller.run, calls[-1:])]

    def check_accept(self, accept: str) -> None:
        best_offer(accept, self._options.default_accept, bodies.REPLY_TYPES)

    def is_one_record(self, body: bytes | bytearray, content_type: str | None) -> bool:
        """Whether a batch transform job expects just one line back for this decoded body."""
        kind = READABLE.get(split_media_type(content_type or "")[0])
        return self._options.batch_transform and kind not in (Format.CSV, Format.JSON_LINES)

    def encode(self, prediction: Any, accept: str, one_record: bool = False) -> tuple[Any, str]:
        return bodies.encode(prediction, accept, self._options.default_accept, one_record)
