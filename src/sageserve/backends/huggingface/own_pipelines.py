"""The pipelines that transformers 5 has dropped, with the scores and shapes of transformers 4."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import Pipeline
from transformers.pipelines.base import ChunkPipeline

PREFIX = "sageserve-"  # transformers refuses the names of the tasks that it has dropped.

_WINDOWING = ("doc_stride", "max_seq_len", "max_question_len", "padding", "truncation")
_RESULTS = {"summarization": "summary", "translation": "translation"}
_TOKENIZING = ("truncation", "src_lang", "tgt_lang")
_DECODING = ("clean_up_tokenization_spaces", "return_tensors")
_LENGTHS = ("max_length", "max_new_tokens")
_DEFAULT_BEAMS, _DEFAULT_NEW_TOKENS = 4, 256
_UNSET_LENGTH = 20  # Old files hold this `max_length` where their authors chose none.


class OwnPipeline:
    """A mixin for our text pipelines. It must come before transformers' base class."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = False

    def __init__(self, *, task: str, **parts: Any) -> None:
        super().__init__(task=task.removeprefix(PREFIX), **parts)  # type: ignore[call-arg]


def default_length(model: Any, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the default limit on new tokens, unless the model or `chosen` sets a length."""
    given = model.generation_config.to_diff_dict() | chosen
    if given.get("max_new_tokens") or given.get("max_length") not in (None, _UNSET_LENGTH):
        return {}
    return {"max_new_tokens": _DEFAULT_NEW_TOKENS}


def generation_options(defaults: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Lay a call's options over the defaults. Either kind of length replaces both kinds."""
    if any(asked.get(name) for name in _LENGTHS):
        defaults = {name: value for name, value in defaults.items() if name not in _LENGTHS}
    return defaults | asked


class QuestionAnswering(OwnPipeline, ChunkPipeline):  # type: ignore[misc]
    """Extractive question answering. A long context is read in windows that overlap."""

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        if isinstance(inputs, dict) and all(isinstance(each, list) for each in inputs.values()):
            rows = zip(*inputs.values(), strict=True)
            inputs = [dict(zip(inputs, row, strict=True)) for row in rows]
        is_one = isinstance(inputs, list) and len(inputs) == 1
        return super().__call__(inputs[0] if is_one else inputs, **parameters)

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        given = {name: value for name, value in parameters.items() if value is not None}
        if "topk" in given:
            given.setdefault("top_k", given.pop("topk"))
        return {name: given.pop(name) for name in _WINDOWING if name in given}, {}, given

    def preprocess(
        self, example: Any, doc_stride: int | None = None, max_seq_len: int | None = None, **_: Any
    ) -> Iterator[dict[str, Any]]:
        tokenizer = self.tokenizer
        fields = example if isinstance(example, dict) else {}
        texts = [fields.get("question"), fields.get("context")]
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError('each input must be like {"question": "...", "context": "..."}')
        length = max_seq_len or min(tokenizer.model_max_length, 384)
        stride = min(length // 2, 128) if doc_stride is None else doc_stride
        room = length - len(tokenizer(texts[0], "-", verbose=False)["input_ids"]) + 1
        side = 1 if tokenizer.padding_side == "right" else 0  # The context's index in the pair.
        if room <= stride and len(tokenizer(*texts, verbose=False)["input_ids"]) > length:
            raise ValueError("the question leaves no room: raise max_seq_len, or lower doc_stride")
        pair, cut = (texts, "only_second") if side else (texts[::-1], "only_first")
        encoded = tokenizer(
            *pair, truncation=cut, max_length=length, stride=stride, return_overflowing_tokens=True
        )
        for index, encoding in enumerate(encoded.encodings):
            names = tokenizer.model_input_names
            inputs = {name: torch.tensor([encoded[name][index]]) for name in names}
            window = _Window(encoding, side, example["context"], tokenizer.cls_token_id)
            yield {**inputs, "window": window, "is_last": index == len(encoded.encodings) - 1}

    def _forward(self, inputs: Any) -> Any:
        rest = {name: inputs.pop(name) for name in ("window", "is_last")}
        output = self.model(**inputs)
        return {"start": output.start_logits, "end": output.end_logits, **rest}

    def postprocess(
        self,
        outputs: Any,
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Any:
        if min(top_k, max_answer_len) < 1:
            raise ValueError("top_k and max_answer_len must be at least 1")
        # Several spans may grow into the same words, whose scores then add up.
        count = 2 * top_k + 10 if align_to_words else top_k
        answers: dict[str, dict[str, Any]] = {}
        no_answer = 1.0
        for output in outputs:
            window: _Window = output["window"]
            starts, ends = window.softmax(output["start"][0]), window.softmax(output["end"][0])
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            for score, first, last in window.best_spans(starts, ends, count, max_answer_len):
                start, end = window.characters(first, last, align_to_words)
                text = window.context[start:end]
                fresh = {"score": 0.0, "start": start, "end": end, "answer": text}
                answers.setdefault(text.lower(), fresh)["score"] += score
        found = list(answers.values())
        if handle_impossible_answer:
            found.append({"score": no_answer, "start": 0, "end": 0, "answer": ""})
        best = sorted(found, key=lambda answer: -answer["score"])[:top_k]
        return best[0] if len(best) == 1 else best


class _Window:
    """The question with one part of the context, as tokens."""

    def __init__(self, encoding: Any, side: int, context: str, cls_id: int | None) -> None:
        self._encoding = encoding
        self._side = side
        self.context = context
        self._in_context = torch.tensor([part == side for part in encoding.sequence_ids])
        self._is_cls = torch.tensor([token == cls_id for token in encoding.ids])

    def softmax(self, logits: torch.Tensor) -> torch.Tensor:
        """Return probabilities over the context's tokens and the token that means no answer."""
        allowed = self._in_context | self._is_cls
        return logits[: len(allowed)].float().masked_fill(~allowed, -torch.inf).softmax(0)

    def best_spans(
        self, starts: torch.Tensor, ends: torch.Tensor, count: int, max_length: int
    ) -> list[tuple[float, int, int]]:
        """Return the `count` best answers, each as its score, its first token and its last."""
        pairs = torch.outer(starts * self._in_context, ends * self._in_context)
        best = pairs.triu().tril(max_length - 1).flatten().topk(min(count, pairs.numel()))
        spans = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        return [(score, *divmod(index, len(ends))) for score, index in spans if score]

    def characters(self, first: int, last: int, whole_words: bool) -> tuple[int, int]:
        """Return where a span of tokens starts and ends in the context's text."""
        encoding = self._encoding
        words = [encoding.token_to_word(token) for token in (first, last)]
        if not whole_words or None in words:
            return encoding.offsets[first][0], encoding.offsets[last][1]
        spans = [encoding.word_to_chars(word, self._side) for word in words]
        return spans[0][0], spans[1][1]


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
