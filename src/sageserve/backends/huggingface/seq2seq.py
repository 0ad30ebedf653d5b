"""Summarization, translation and text2text, in the shapes that transformers 4 gave them."""

from typing import Any

from transformers import Pipeline

from sageserve.backends.huggingface.own import OwnPipeline

_RESULTS = {"summarization": "summary", "translation": "translation"}
_TOKENIZING = ("truncation", "src_lang", "tgt_lang")
_DECODING = ("clean_up_tokenization_spaces", "return_tensors")
_BEAMS, _NEW_TOKENS = 4, 256  # Unless the model or the request says otherwise.


class Seq2Seq(OwnPipeline, Pipeline):  # type: ignore[misc]
    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        model, task = self.model, self.task
        by_task = getattr(model.config, "task_specific_params", None) or {}
        if task == "translation":  # The model's first pair of languages.
            task = next((name for name in by_task if name.startswith("translation_")), task)
        own = dict(by_task.get(task, {}))
        self._prefix = own.pop("prefix", None) or getattr(model.config, "prefix", None) or ""
        self._defaults = own
        self._result = _RESULTS.get(task.partition("_")[0], "generated")
        self._languages = task.split("_")[1::2]

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        results = super().__call__(inputs, **parameters)
        if isinstance(inputs, list) and all(len(each) == 1 for each in results):
            return [each[0] for each in results]
        return results

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        tokenizing = {name: parameters.pop(name) for name in _TOKENIZING if name in parameters}
        decoding = {name: parameters.pop(name) for name in _DECODING if name in parameters}
        parameters.pop("return_text", None)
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
        return tokenizer(
            self._prefix + text, truncation=truncation, return_token_type_ids=False,
            return_tensors="pt",
        )  # fmt: skip

    def _forward(self, inputs: Any, **parameters: Any) -> Any:
        model = self.model
        options = self._defaults | parameters
        given = model.generation_config.to_diff_dict() | options
        if "num_beams" not in given:
            options["num_beams"] = _BEAMS
        if given.keys().isdisjoint(("max_length", "max_new_tokens")):
            options["max_new_tokens"] = _NEW_TOKENS
        sequences = model.generate(**inputs, **options)
        return {"sequences": sequences.unflatten(0, (len(inputs["input_ids"]), -1))}

    def postprocess(
        self, outputs: Any, clean_up_tokenization_spaces: bool = False, return_tensors: bool = False
    ) -> Any:
        tokenizer = self.tokenizer
        if return_tensors:
            return [{f"{self._result}_token_ids": ids} for ids in outputs["sequences"][0]]
        texts = tokenizer.batch_decode(
            outputs["sequences"][0], skip_special_tokens=True,
            clean_up_tokenization_spaces=clean_up_tokenization_spaces,
        )  # fmt: skip
        return [{f"{self._result}_text": text} for text in texts]
