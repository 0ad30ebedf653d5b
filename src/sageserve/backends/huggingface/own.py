"""What our own pipelines have in common."""

from typing import Any

PREFIX = "sageserve-"  # transformers refuses the names of the tasks that it has dropped.


class OwnPipeline:
    """It comes before one of transformers' base classes."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = False

    def __init__(self, *, task: str, **parts: Any) -> None:
        super().__init__(task=task.removeprefix(PREFIX), **parts)  # type: ignore[call-arg]
