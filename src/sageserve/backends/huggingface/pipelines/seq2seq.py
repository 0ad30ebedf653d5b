"""The pipeline from text to text, with the replies of transformers 4.57.

That version's pipeline overrules a model's own `num_beams` and `max_length`. This one follows them.
"""

from typing import Any

from transformers import Pipeline

from sageserve.backends.huggingface.pipelines.base import (
    OwnPipeline,
    default_length,
    generation_options,
)

_RESULTS = {"summarization": "summary", "translation": "translation"}
_TOKENIZING = ("truncation", "src_lang", "tgt_lang")
_DECODING = ("clean_up_tokenization_spaces", "return_tensors")
_DEFAULT_BEAMS = 4


class Seq2Seq(OwnPipeline, Pipeline):  # type: ignore[misc]
    """Summarization, translation and text2text generation."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        model, task = self.model, self.task
        by_task = getattr(model.config, "task_specific_params", None) or {}
        if task == "translation":  # With no languages named, the model's first pair is used.
            task = next((name for name in by_task if name.startswith("translation_")), task)
        defaults = dict(by_task.get(task, {}))
        prefix = defaults.pop("prefix", None)
        if "num_beams" not in model.generation_config.to_diff_dict():
            defaults.setdefault("num_beams", _DEFAULT_BEAMS)
        # These lie over the model's `generation_config`, and under a call's own options.
        self.generation_defaults = defaults | default_length(model, defaults)
        self._prefix = prefix or getattr(model.config, "prefix", None) or ""
        self._result = _RESULTS.get(task.partition("_")[0], "generated")
        self._languages = task.split("_")[1::2]  # translation_en_to_de gives en and de.

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        results = super().__call__(inputs, **parameters)
        if isinstance(inputs, list) and all(len(each) == 1 for each in results):
            return [each[0] for each in results]
        return results

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        tokenizing = {name: parameters.pop(name) for name in _TOKENIZING if name in parameters}
        decoding = {name: parameters.pop(name) for name in _DECODING if name in parameters}
        parameters.pop("return_text", None)
        parameters.update(parameters.pop("generate_kwargs", None) or {})
        if stop := parameters.pop("stop_sequence", None):
            parameters.update(stop_strings=stop, tokenizer=self.tokenizer)
        return tokenizing, parameters, decoding

    def preprocess(self, text: Any, truncation: Any = False, **languages: Any) -> Any:
        tokenizer = self.tokenizer
        if not isinstance(text, str):
            raise TypeError("inputs must be a text or a list of texts")
        if self._result == "translation" and hasattr(tokenizer, "_build_translation_inputs"):
            pair = dict(zip(("src_lang", "tgt_lang"), self._languages or (None, None), strict=True))
            return tokenizer._build_translation_inputs(
                text, return_tensors="pt", truncation=truncation, **pair | languages
            )
        text = self._prefix + text
        return tokenizer(
            text, truncation=truncation, return_token_type_ids=False, return_tensors="pt"
        )

    def _forward(self, inputs: Any, **parameters: Any) -> Any:
        options = generation_options(self.generation_defaults, parameters)
        sequences = self.model.generate(**inputs, **options)
        return {"sequences": sequences.unflatten(0, (len(inputs["input_ids"]), -1))}

    def postprocess(
        self, outputs: Any, clean_up_tokenization_spaces: bool = False, return_tensors: bool = False
    ) -> Any:
        sequences, clean_up = outputs["sequences"][0], clean_up_tokenization_spaces
        if return_tensors:
            return [{f"{self._result}_token_ids": ids} for ids in sequences]
        texts = self.tokenizer.batch_decode(
            sequences, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up
        )
        return [{f"{self._result}_text": text} for text in texts]
