"""The default hooks for a `save_pretrained` folder, as AWS's Hugging Face toolkit has them.

Modules that import transformers are themselves imported only when a model needs them.
"""

import sys
from pathlib import Path
from typing import Any

from sageserve.errors import BadRequest
from sageserve.formats import is_pretrained, loads_by_itself
from sageserve.handler.defaults.huggingface import bodies
from sageserve.handler.defaults.huggingface.calls import Caller
from sageserve.handler.defaults.huggingface.grouping import Grouper, obstacle_to_joining
from sageserve.handler.defaults.huggingface.loader import load_pipeline
from sageserve.handler.defaults.placement import worker_device
from sageserve.handler.options import Options


def is_for_huggingface(model_dir: Path, options: Options, has_model_fn: bool) -> bool:
    """Unless the user says so, only a model that the other defaults could not serve."""
    if options.toolkit:
        return options.toolkit == "huggingface"
    if not is_pretrained(model_dir):
        return False
    alias = sys.modules.get("sagemaker_huggingface_inference_toolkit")
    return hasattr(alias, "IS_SAGESERVE") or not (has_model_fn or loads_by_itself(model_dir))


class HuggingFaceDefaults:
    """The default model_fn, input_fn, predict_fn and output_fn of one model."""

    def __init__(self, options: Options, gpu_id: int | None) -> None:
        self._options = options
        self._gpu_id = gpu_id
        self._grouper: Grouper | None = None
        self.task: str | None = None
        self.obstacle: str | None = None  # Why requests cannot share model calls.

    def load(self, model_dir: str) -> Any:
        return load_pipeline(Path(model_dir), self._options, worker_device(self._gpu_id))

    def bind(self, model: Any, *, default_predict: bool, default_loader: bool) -> None:
        self._caller = Caller(model, self._options)
        self.task = self._caller.task
        self.obstacle = obstacle_to_joining(model) if default_predict else "the script predicts"
        if not self.obstacle:
            self._grouper = Grouper(model, self._caller)

    def decode(self, body: bytes | bytearray | str, content_type: str | None) -> Any:
        return bodies.decode(body, content_type, self._options)

    def predict(self, data: Any, model: Any) -> Any:
        return self.predict_each([data])[0]

    def predict_each(self, inputs: list[Any]) -> list[Any]:
        """One prediction for each request's data, from as few model calls as pay off."""
        records = [data if isinstance(data, bodies.Lines) else [data] for data in inputs]
        try:
            results = iter(self._run([record for each in records for record in each]))
        except BadRequest:
            if len(inputs) == 1 and isinstance(inputs[0], bodies.Lines):
                return [inputs[0].map(self._caller.predict)]  # This names the record at fault.
            raise
        return [
            data.map(lambda _: next(results)) if isinstance(data, bodies.Lines) else next(results)
            for data in inputs
        ]

    def _run(self, records: list[Any]) -> list[Any]:
        calls = list(map(self._caller.read, records))
        return self._grouper.run(calls) if self._grouper else list(map(self._caller.run, calls))

    def check_accept(self, accept: str) -> None:
        bodies.reply_type(accept, self._options.default_accept)

    def is_one_record(self, body: bytes | bytearray, content_type: str | None) -> bool:
        return False  # `Lines` keeps records apart by itself.

    def encode(self, prediction: Any, accept: str, one_record: bool = False) -> tuple[Any, str]:
        return bodies.encode(prediction, accept, self._options.default_accept)
