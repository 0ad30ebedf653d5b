"""Tells which task a folder's model is for, and finds a pipeline for that task."""

import difflib
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.pipelines import PIPELINE_REGISTRY, SUPPORTED_TASKS, TASK_ALIASES

from sageserve.backends.huggingface.pipelines.base import PREFIX
from sageserve.backends.huggingface.pipelines.embeddings import SentenceEmbeddings
from sageserve.backends.huggingface.pipelines.images import (
    ImageToImage,
    ImageToText,
    VisualQuestionAnswering,
)
from sageserve.backends.huggingface.pipelines.question_answering import QuestionAnswering
from sageserve.backends.huggingface.pipelines.sentence_modules import library_config
from sageserve.backends.huggingface.pipelines.seq2seq import Seq2Seq
from sageserve.errors import ModelError
from sageserve.models.files import read_json
from sageserve.models.huggingface import language_model
from sageserve.models.huggingface.file_names import CONFIG, MODULES

# Our own pipelines and their Auto classes, for tasks that the installed transformers may lack.
_OWN = {
    "sentence-embeddings": (SentenceEmbeddings, "AutoModel"),
    "question-answering": (QuestionAnswering, "AutoModelForQuestionAnswering"),
    "text2text-generation": (Seq2Seq, "AutoModelForSeq2SeqLM"),
    "summarization": (Seq2Seq, "AutoModelForSeq2SeqLM"),
    "translation": (Seq2Seq, "AutoModelForSeq2SeqLM"),
    "image-to-text": (ImageToText, "AutoModelForImageTextToText"),
    "visual-question-answering": (VisualQuestionAnswering, "AutoModelForVisualQuestionAnswering"),
    "image-to-image": (ImageToImage, "AutoModelForImageToImage"),
}
# Ours serve these on transformers 4 too. Its own hold all windows of a context at once, and drop
# the options of `generate` for a question about an image.
_ALWAYS_OWN = ("question-answering", "visual-question-answering")
# These tasks are told by transformers' lists of classes, whose names end as text models' names do.
_BY_LIST = {
    "IMAGE_CLASSIFICATION": "image-classification",
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "zero-shot-image-classification",
    "OBJECT_DETECTION": "object-detection",
    "ZERO_SHOT_OBJECT_DETECTION": "zero-shot-object-detection",
    "IMAGE_SEGMENTATION": "image-segmentation",
    "SEMANTIC_SEGMENTATION": "image-segmentation",
    "UNIVERSAL_SEGMENTATION": "image-segmentation",
    "DEPTH_ESTIMATION": "depth-estimation",
    "IMAGE_TEXT_TO_TEXT": "image-text-to-text",
    "IMAGE_TO_IMAGE": "image-to-image",
    "VIDEO_CLASSIFICATION": "video-classification",
    "AUDIO_CLASSIFICATION": "audio-classification",
    "CTC": "automatic-speech-recognition",
    "SPEECH_SEQ_2_SEQ": "automatic-speech-recognition",
    "TEXT_TO_WAVEFORM": "text-to-audio",
    "TABLE_QUESTION_ANSWERING": "table-question-answering",
    "DOCUMENT_QUESTION_ANSWERING": "document-question-answering",
}
_SEQ2SEQ = ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "T5WithLMHeadModel")
_BY_ENDING = {
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
    "fill-mask": ("ForMaskedLM",),
    "text-generation": language_model.CLASS_ENDINGS,
    "text2text-generation": _SEQ2SEQ,
}


def how_to_name_task(asked: str | None) -> str:
    """Return the start of a sentence that advises naming a task, or changing the one `asked`."""
    return f"{'Change' if asked else 'Set'} HF_TASK, or hfTask in model-config.yaml"


def infer_task(
    folder: Path, architectures: list[str] | None, adapter_task: str | None = None
) -> str:
    """Tell the task from the folder's files and the model's class, and refuse to guess.

    An adapter's task wins over the class of a text model. It does not for a model of images or
    sound, since peft names only text tasks, and calls an image classifier's adapter SEQ_CLS too.
    """
    has_modules = (folder / MODULES).is_file()
    if has_modules and library_config(folder).get("model_type") != "CrossEncoder":
        return "sentence-embeddings"
    name = (architectures or ["no architecture"])[0]
    if name in ("ViltForQuestionAnswering", "BlipForQuestionAnswering"):
        return "visual-question-answering"
    if name == "VisionEncoderDecoderModel" and not _names_processor(folder):
        return "image-to-text"  # image-text-to-text cannot load such a model.
    tasks = {task for kind, task in _BY_LIST.items() if name in _classes(kind)}
    if name in _classes("CAUSAL_LM") and tasks:
        tasks.add("text-generation")
    if adapter_task and (len(tasks) != 1 or adapter_task == "feature-extraction"):
        return adapter_task
    tasks = tasks or {task for task, endings in _BY_ENDING.items() if name.endswith(endings)}
    if len(tasks) != 1:
        doubt = f"may be for {' or '.join(sorted(tasks))}" if tasks else "does not tell the task"
        usual = "text-generation" if "LMHead" in name else "feature-extraction"
        example = min(tasks, default=usual)
        raise ModelError(
            f"{folder / CONFIG} names {name}, which {doubt}. "
            f"{how_to_name_task(None)}, such as {example}."
        )
    return tasks.pop()


def main_name(task: str, folder: Path, config: Any) -> str:
    """Return our name for a task that is given by its tag on the Hub, if the model fits it."""
    advice = f"{how_to_name_task(task)}, to its task."
    if task == "text-ranking":
        if config.num_labels != 1:
            name = (config.architectures or [config.model_type])[0]
            raise ModelError(
                f"text-ranking needs a classifier with one label, and this {name} is none. {advice}"
            )
        return "text-classification"
    if task in ("sentence-similarity", "sentence-embeddings"):
        if not (folder / MODULES).is_file():
            raise ModelError(
                f"{task} needs the {MODULES} of sentence-transformers, which says how to pool the "
                "tokens. Save the model with SentenceTransformer(folder).save(folder). "
                f"Or else: {advice}"
            )
        return "sentence-embeddings"
    return task


def pipeline_name(task: str, config: Any, hf_task: str | None) -> str:
    """Return the name to pass to `pipeline`, after registering our own if transformers has none.

    `hf_task` is that setting, so that an error does not advise setting it again.
    """
    if task in getattr(config, "custom_pipelines", ()):
        return task
    name = "visual-question-answering" if task == "vqa" else task
    # A name such as translation_en_to_de or ner is registered under another.
    key = "translation" if name.startswith("translation_") else TASK_ALIASES.get(name, name)
    if key in _ALWAYS_OWN or (key in _OWN and key not in SUPPORTED_TASKS):
        pipeline, loader = _OWN[key]
        if pipeline is SentenceEmbeddings and "t5" in config.model_type:
            loader = "AutoModelForTextEncoding"  # The files of such a T5 hold no decoder.
        name = key = PREFIX + name
        SUPPORTED_TASKS.pop(key, None)  # A second registration would log a warning.
        PIPELINE_REGISTRY.register_pipeline(key, pipeline, getattr(transformers, loader))
    if key not in SUPPORTED_TASKS:
        known = sorted({*SUPPORTED_TASKS, *_OWN})
        near = difflib.get_close_matches(task.lower(), known, n=1, cutoff=0.8)
        advice = f"Did you mean {near[0]}?" if near else f"Choose one of {', '.join(known)}."
        raise ModelError(f"transformers {transformers.__version__} has no task {task!r}. {advice}")
    loaders = SUPPORTED_TASKS[key]["pt"]
    is_supported = any(type(config) in loader._model_mapping for loader in loaders)
    if not (is_supported or hasattr(config, "auto_map")):
        advice = how_to_name_task(hf_task)
        raise ModelError(f"A {config.model_type} model cannot do {task}. {advice}, to its task.")
    return name


def _names_processor(folder: Path) -> bool:
    """Whether any of a model's configs names a class that joins its tokenizer and its images."""
    files = ("config", "processor_config", "preprocessor_config", "tokenizer_config")
    return any(read_json(folder / f"{name}.json").get("processor_class") for name in files)


def _classes(kind: str) -> set[str]:
    """Return the names of the model classes in one of transformers' lists."""
    listed = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {}).values()
    return {name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)}
