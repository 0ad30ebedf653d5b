"""The hooks that stand in for those an inference script leaves out."""

from collections.abc import Sequence
from typing import Any

import torch

from sageserve.backends.codecs.bodies import is_one_line, read_body, write_body
from sageserve.backends.codecs.json_text import read_tables
from sageserve.backends.huggingface.calls import PipelineCaller, is_pipeline
from sageserve.backends.pytorch.channels_last import in_usual_layout, put_channels_last
from sageserve.backends.pytorch.inputs import ModelInputs, ScriptInputs
from sageserve.backends.pytorch.loader import load_model
from sageserve.backends.pytorch.placement import CPU, input_device, prepare, worker_device
from sageserve.backends.pytorch.predict import Predictor
from sageserve.backends.pytorch.signature import Signature, read_signature
from sageserve.config.media_types import Format, negotiate, parse_content_type
from sageserve.config.settings import Settings


class PyTorchBackend:
    """The default model_fn, input_fn, predict_fn and output_fn of one model."""

    def __init__(self, options: Settings, gpu_id: int | None) -> None:
        self._options = options
        self._gpu_id = gpu_id
        self._dtype = getattr(torch, options.input_dtype) if options.input_dtype else None
        self._default_predict = False
        self._channels_last = False
        self._signature = Signature()
        self._reads_tables = False
        self._inputs: ModelInputs | ScriptInputs = ScriptInputs(self._dtype, CPU)
        self._predictor = Predictor(Signature(), self._dtype, CPU)
        self._caller: PipelineCaller | None = None  # For a transformers pipeline.

    def load(self, model_dir: str) -> Any:
        return load_model(model_dir, worker_device(self._gpu_id))

    def bind(self, model: Any, *, default_predict: bool, default_loader: bool) -> None:
        """Work out once what the loaded model takes and where it is."""
        self._default_predict = default_predict
        if default_predict:
            prepare(model, worker_device(self._gpu_id))
        if default_predict and default_loader and self._options.channels_last:
            self._channels_last = put_channels_last(model)
        # A model that a script placed out of sight is most likely on plain `cuda`.
        placed_here = default_loader or (default_predict and hasattr(model, "to"))
        device = input_device(model, worker_device(self._gpu_id if placed_here else None))
        signature = read_signature(model) if default_predict else Signature()
        self._predictor = Predictor(signature, self._dtype, device)
        self._signature = signature
        if default_predict and is_pipeline(model):
            self._caller = PipelineCaller(model, self._options)
        if default_predict:
            self._inputs = ModelInputs(signature, self._dtype, device)
        else:
            self._inputs = ScriptInputs(self._dtype, device)
        takes_floats = self._inputs.table_dtype is torch.float32
        self._reads_tables = takes_floats and not self._options.csv_columns

    def decode(self, body: bytes | bytearray | str, content_type: str | None) -> Any:
        if not isinstance(body, str) and (table := self.decode_tables([body], content_type)):
            return table[0]
        media = parse_content_type(content_type)
        value = read_body(body, media, self._options, allow_missing=not self._default_predict)
        if self._caller and self._is_for_caller(value):
            return value
        return self._inputs.convert(value, media.format)

    def decode_tables(
        self, bodies: Sequence[bytes | bytearray], content_type: str | None
    ) -> tuple[torch.Tensor, list[int]] | None:
        """The input for all these bodies joined, and their rows, if they are tables in JSON."""
        is_json = self._reads_tables and parse_content_type(content_type).format is Format.JSON
        if not (is_json and (read := read_tables(bodies))):
            return None
        return self._inputs.place(torch.from_numpy(read[0])), read[1]

    def predict(self, data: Any, model: Any) -> Any:
        if self._caller and self._is_for_caller(data):
            return self._caller.predict(data)
        prediction = self._predictor.predict(data, model)
        return in_usual_layout(prediction) if self._channels_last else prediction

    def _is_for_caller(self, data: Any) -> bool:
        """Whether it has `parameters`, or `inputs` for a pipeline that calls them otherwise."""
        return isinstance(data, dict) and (
            "parameters" in data or ("inputs" in data and not self._signature.accepts(data))
        )

    def check_accept(self, accept: str) -> None:
        negotiate(accept, self._options.default_accept)

    def is_one_record(self, body: bytes | bytearray, content_type: str | None) -> bool:
        """Whether a batch transform job expects just one line back for this decoded body."""
        return self._options.batch_transform and is_one_line(body, parse_content_type(content_type))

    def json_type(self, accept: str) -> str | None:
        """The reply's Content-Type, if that is JSON."""
        media = negotiate(accept, self._options.default_accept)
        return media.name if media.format is Format.JSON else None

    def encode(self, prediction: Any, accept: str, one_record: bool = False) -> tuple[bytes, str]:
        """The reply's body and its Content-Type."""
        media = negotiate(accept, self._options.default_accept)
        return write_body(prediction, media, self._options, one_record=one_record), media.name
