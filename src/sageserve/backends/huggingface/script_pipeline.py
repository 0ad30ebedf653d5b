"""Serves a pipeline that a script's model_fn has returned under the PyTorch defaults."""

from collections.abc import Iterator
from typing import Any

from sageserve.backends.huggingface.media import takes_media
from sageserve.backends.huggingface.pipeline_caller import PipelineCaller, without_reply_limit
from sageserve.backends.huggingface.tasks.interface import SpeedupLimits
from sageserve.backends.interface import Failure, ModelSetup
from sageserve.backends.pytorch.signature import read_signature
from sageserve.errors import BadRequest


class ScriptPipeline:
    """Takes the requests that are meant for the pipeline through the checks of its task."""

    def __init__(self, setup: ModelSetup, pipeline: Any) -> None:
        self._signature = read_signature(pipeline)
        self._caller = None
        if not setup.script_predicts:
            self._caller = PipelineCaller(pipeline, without_reply_limit(setup.settings))
            self._caller.task.prove_grouping(SpeedupLimits())
        self.knows_task = self._caller is not None and not self._caller.task.is_custom
        self._has_output_fn = setup.has_hook("output_fn")  # The default one writes no stream.
        # An input_fn may hand the pipeline a file that it has written itself.
        self._may_get_own_files = takes_media(pipeline) and setup.has_hook("input_fn")

    def takes(self, data: Any) -> bool:
        """Whether `predict` is to get this input. Others, such as arrays, go to the pipeline."""
        if self._caller is None:
            return False
        if isinstance(data, dict) and data.keys() & {"inputs", "parameters"}:
            return self.knows_task or "parameters" in data or not self._signature.accepts(data)
        is_json = isinstance(data, str | list | dict)
        return is_json and self.knows_task and not self._may_get_own_files

    def predict(self, data: Any) -> Any:
        assert self._caller
        task, first = self._caller.task, self._signature.first.name
        # A key may name the pipeline's first argument, such as `images`, in place of `inputs`.
        is_renamed = isinstance(data, dict) and "inputs" not in data
        if is_renamed and first not in (*task.parts, *task.keyword_parts):
            data = {"inputs" if key == first else key: value for key, value in data.items()}
        (result,) = self._caller.predict([data])
        if type(result) is Failure:
            raise result.error
        if isinstance(result, Iterator) and not self._has_output_fn:
            raise BadRequest('Leave out "stream", or set SAGESERVE_TOOLKIT=huggingface.')
        return result
