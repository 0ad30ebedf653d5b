"""Finds the task that serves a pipeline."""

import sys
from typing import Any

from sageserve.backends.huggingface.tasks import (
    classification,
    embedding,
    generation,
    media_tasks,
    pass_through,
    question_answering,
    ranking,
    single_text,
    text_generation,
    token_classification,
)
from sageserve.backends.huggingface.tasks.interface import Task
from sageserve.config.settings import Settings

TASK_ALIASES = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "vqa": "visual-question-answering",
    "text-to-speech": "text-to-audio",
}
_TASKS: dict[str, type[Task]] = {
    "text-classification": classification.TextClassification,
    "zero-shot-classification": classification.ZeroShotClassification,
    "fill-mask": single_text.FillMask,
    "feature-extraction": single_text.FeatureExtraction,
    "sentence-embeddings": embedding.SentenceEmbedding,
    "question-answering": question_answering.ExtractiveAnswering,
    "token-classification": token_classification.TokenClassification,
    "text-generation": text_generation.TextGeneration,
    "text2text-generation": generation.TextToText,
    "summarization": generation.TextToText,
    "translation": generation.TextToText,
    "image-classification": media_tasks.ImageClassification,
    "audio-classification": media_tasks.AudioClassification,
    "zero-shot-audio-classification": media_tasks.ZeroShotAudioClassification,
    "automatic-speech-recognition": media_tasks.SpeechRecognition,
    **dict.fromkeys(pass_through.DECLARATIONS, pass_through.DeclaredTask),
}
# A pipeline that overrides one of these methods may take other inputs, or give other answers.
_STEPS = (
    "__call__",
    "_sanitize_parameters",
    "run_single",
    "preprocess",
    "forward",
    "_forward",
    "postprocess",
)
_LIBRARY_MODULES = ("transformers.", "sageserve.")


def is_pipeline(model: Any) -> bool:
    pipelines = sys.modules.get("transformers.pipelines")
    return pipelines is not None and isinstance(model, pipelines.Pipeline)


def task_name(model: Any) -> str | None:
    """Return a pipeline's task by its main name, or None if this is no pipeline."""
    if not is_pipeline(model):
        return None
    if name := TASK_ALIASES.get(model.task, model.task):
        return str(name)
    # A pipeline that was made from its class, and not by `pipeline`, has no name.
    from transformers.pipelines import PIPELINE_REGISTRY

    names = [name for name in _TASKS if name in PIPELINE_REGISTRY.supported_tasks]
    classes = {PIPELINE_REGISTRY.check_task(name)[1]["impl"]: name for name in names}
    for kind in type(model).__mro__:
        if name := classes.get(kind) or classes.get(f"{kind.__module__}.{kind.__name__}"):
            return str(name)
    return type(model).__name__


def task_for(model: Any, settings: Settings) -> Task:
    """Make the task for a pipeline, or for whatever a script's model_fn has returned."""
    name = task_name(model)
    kind = _TASKS.get(str(name).partition("_")[0])  # A translation's name may give its languages.
    if kind is None or not all(_is_from_library(model, method) for method in _STEPS):
        kind = pass_through.CustomTask
    elif kind is classification.TextClassification and model.model.config.num_labels == 1:
        kind = ranking.Ranking
    return kind(name, model, settings)


def _is_from_library(model: Any, method: str) -> bool:
    return str(getattr(model, method).__module__).startswith(_LIBRARY_MODULES)
