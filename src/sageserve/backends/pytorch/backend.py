"""The PyTorch backend, whose steps are the default model_fn, input_fn, predict_fn and output_fn."""

from collections.abc import Sequence
from typing import Any

import torch

from sageserve.backends.codecs.bodies import is_one_line, read_body, write_body
from sageserve.backends.codecs.json_text import read_tables
from sageserve.backends.huggingface.media import holds_media_pipeline, refuse_locations
from sageserve.backends.huggingface.script_pipeline import ScriptPipeline
from sageserve.backends.huggingface.tasks.catalog import is_pipeline
from sageserve.backends.interface import ModelBackend, ModelSetup, Tables
from sageserve.backends.pytorch import placement
from sageserve.backends.pytorch.compiled import with_checks
from sageserve.backends.pytorch.inputs import ModelInputs, ScriptInputs
from sageserve.backends.pytorch.loader import load_model
from sageserve.backends.pytorch.placement import input_device, worker_device
from sageserve.backends.pytorch.predict import Predictor, unwrapped, wrong_shape
from sageserve.backends.pytorch.signature import Signature, read_signature
from sageserve.backends.request import DECODE, WAIT, Reply, Request
from sageserve.backends.runtimes.onnx_model import OnnxModel
from sageserve.config.media_types import Format, negotiate, parse_content_type
from sageserve.errors import SageserveError
from sageserve.protocol.messages import Capabilities

_MAX_BYTES_PARSED_TOGETHER = 2**20  # Parsed numbers take several times the memory of their text.
_QUANTIZED_TOGETHER = (
    "A batch's requests run one by one and are never joined, because the ONNX file's dynamic "
    "quantization would let them change each other's answers. `sageserve optimize --int8` does not."
)


class PyTorchBackend(ModelBackend):
    """Serves a model file, or whatever callable a script's model_fn returns."""

    @staticmethod
    def recognizes(setup: ModelSetup) -> bool:
        return True  # `load_model` explains what is wrong with a folder that holds no model.

    @staticmethod
    def load_model(setup: ModelSetup) -> Any:
        return load_model(str(setup.model_dir), worker_device(setup.gpu_id))

    def __init__(self, setup: ModelSetup, model: Any) -> None:
        """Place the model, and work out once what inputs it takes."""
        super().__init__(setup, model)
        self._settings = settings = setup.settings
        self._allow_missing = setup.script_predicts  # Only a script can make sense of NaN.
        predicts_here, loads_here = not setup.script_predicts, not setup.has_hook("model_fn")
        self._signature, self._is_channels_last = Signature(), False
        if predicts_here:
            model = with_checks(model, setup.model_dir)
            placement.prepare(model, worker_device(setup.gpu_id))
            if loads_here and settings.channels_last:
                self._is_channels_last = placement.put_channels_last(model)
            self._signature = read_signature(model)
        self._pipeline = ScriptPipeline(setup, model) if is_pipeline(model) else None
        # A pipeline opens any URL or path that reaches it without the checks of a known task.
        is_safe = settings.allow_urls or (self._pipeline and self._pipeline.knows_task)
        self._refuses_locations = not is_safe and holds_media_pipeline(setup, model)
        if self._pipeline and predicts_here:
            self.capabilities = Capabilities(supports_cancel=True)
        # A model that a script has placed out of sight is most likely on plain `cuda`.
        is_placed_here = loads_here or (predicts_here and hasattr(model, "to"))
        device = input_device(model, worker_device(setup.gpu_id if is_placed_here else None))
        dtype = getattr(torch, settings.input_dtype) if settings.input_dtype else None
        self._predictor = Predictor(self._signature, dtype, device)
        self._inputs: ModelInputs | ScriptInputs = ScriptInputs(dtype, device)
        if predicts_here:
            self._inputs = ModelInputs(self._signature, dtype, device)
        self._reads_tables = self._inputs.table_dtype is torch.float32 and not settings.csv_columns
        if isinstance(model, OnnxModel) and model.mixes_rows():
            self.unfused_warning = _QUANTIZED_TOGETHER
        setup.replace_forward(model)
        # Without a script, nothing can add a hook to the module later.
        self._forward = model if setup.script or setup.hooks else unwrapped(model)

    def check_accept(self, request: Request) -> None:
        default = self._settings.default_accept
        negotiate(request.accept_or(default), default)

    def decode(self, request: Request) -> Any:
        body, content_type = request.body, request.content_type
        data = self.read(body, content_type)
        if self._refuses_locations:
            refuse_locations(data)
        if self._settings.batch_transform and is_one_line(body, parse_content_type(content_type)):
            request.mark_as_one_record()
        return data

    def predict(self, inputs: list[Any]) -> Sequence[Any]:
        (data,) = inputs
        try:
            return [self.call_model(data)]
        except Exception as error:
            # With no input_fn in between, a wrong shape is the caller's doing.
            if not self.setup.has_hook("input_fn") and (refusal := wrong_shape(data, error)):
                raise refusal from error
            raise

    def encode(self, request: Request, prediction: Any) -> Reply:
        accept = request.accept_or(self._settings.default_accept)
        body, content_type = write_body(prediction, accept, self._settings, request.is_one_record)
        return request.reply(body, content_type)

    def decode_tables(self, requests: list[Request]) -> Tables | None:
        first, bodies = requests[0], [request.body for request in requests]
        types = {(request.content_type, request.accept) for request in requests}
        if len(types) > 1 or sum(map(len, bodies)) > _MAX_BYTES_PARSED_TOGETHER:
            return None
        Request.begin_all(requests, DECODE)
        default = self._settings.default_accept
        try:
            media = negotiate(first.accept_or(default), default)
            is_json = media.format is Format.JSON
            if is_json and (read := self.read_tables(bodies, first.content_type)):
                return Tables(*read, media.name)
        except SageserveError:
            pass  # When it is decoded alone, each request gets its own refusal.
        Request.begin_all(requests, WAIT)
        return None

    # These are the steps on plain values. `DefaultPytorchInferenceHandler` offers them to scripts.

    def read(self, body: bytes | bytearray | str, content_type: str | None) -> Any:
        """Turn a body into the input of the model, or of a script's predict_fn."""
        if not isinstance(body, str) and (table := self.read_tables([body], content_type)):
            return table[0]
        media = parse_content_type(content_type)
        value = read_body(body, media, self._settings, allow_missing=self._allow_missing)
        if self._pipeline and self._pipeline.takes(value):
            return value
        return self._inputs.convert(value, media.format)

    def read_tables(
        self, bodies: Sequence[bytes | bytearray], content_type: str | None
    ) -> tuple[torch.Tensor, list[int]] | None:
        """Return one input for all these bodies, and each one's rows, if they are JSON tables."""
        is_json = self._reads_tables and parse_content_type(content_type).format is Format.JSON
        if not (is_json and (read := read_tables(bodies))):
            return None
        return self._inputs.place(torch.from_numpy(read[0])), read[1]

    def call_model(self, data: Any) -> Any:
        """Return the model's prediction for one input."""
        if self._pipeline and self._pipeline.takes(data):
            return self._pipeline.predict(data)
        prediction = self._predictor.predict(data, self._forward)
        return placement.in_usual_layout(prediction) if self._is_channels_last else prediction

    def write(self, prediction: Any, accept: str, one_record: bool = False) -> tuple[bytes, str]:
        """Return the body for a prediction, and its Content-Type."""
        return write_body(prediction, accept, self._settings, one_record)
