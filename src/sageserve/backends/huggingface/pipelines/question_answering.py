"""Extractive question answering, with the answers of transformers 4.57 and in bounded memory."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.pipelines.base import ChunkPipeline

from sageserve.backends.huggingface.pipelines.base import PREFIX, OwnPipeline, window_sizes
from sageserve.errors import ModelError

_WINDOWING = ("doc_stride", "max_seq_len")
_WITHOUT_EFFECT = ("max_question_len", "padding", "truncation")  # transformers 4 ignores them.
# A text is tokenized in pieces of this many characters. Each is read with a margin on both sides,
# so that the words at its edges get the tokens that they have in the whole text.
_PIECE_CHARS, _MARGIN_CHARS = 32_768, 1024
_KEPT_ANSWERS = 20_000  # A context with twice as many candidates forgets the weaker ones.


class QuestionAnswering(OwnPipeline, ChunkPipeline):  # type: ignore[misc]
    """Finds the span of a context that answers a question, in windows that overlap."""

    def __new__(cls, **parts: Any) -> Any:
        """Leave a slow tokenizer, which gives no offsets, to the pipeline of transformers 4."""
        tokenizer = parts.get("tokenizer")
        if tokenizer is None or tokenizer.is_fast:
            return super().__new__(cls)
        if original := getattr(transformers, "QuestionAnsweringPipeline", None):
            return original(**parts | {"task": parts["task"].removeprefix(PREFIX)})
        raise ModelError(
            f"transformers 5 has dropped question-answering, and sageserve's own needs a fast "
            f"tokenizer, which {type(tokenizer).__name__} is not. Pin `transformers<5` in "
            "code/requirements.txt."
        )

    def __call__(
        self, inputs: Any = None, context: Any = None, question: Any = None, **parameters: Any
    ) -> Any:
        """Take a dict or a list of dicts, or else the question and the context as arguments."""
        if context is not None:
            question = inputs if question is None else question
            if isinstance(question, list) and isinstance(context, str):
                context = [context] * len(question)
            inputs = {"question": question, "context": context}
        if isinstance(inputs, dict) and all(isinstance(each, list) for each in inputs.values()):
            rows = zip(*inputs.values(), strict=True)
            inputs = [dict(zip(inputs, row, strict=True)) for row in rows]
        is_one = isinstance(inputs, list) and len(inputs) == 1
        return super().__call__(inputs[0] if is_one else inputs, **parameters)

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        given = {name: value for name, value in parameters.items() if value is not None}
        for name in _WITHOUT_EFFECT:
            given.pop(name, None)
        if "topk" in given:
            given.setdefault("top_k", given.pop("topk"))
        return {name: given.pop(name) for name in _WINDOWING if name in given}, {}, given

    def get_iterator(
        self,
        inputs: Iterable[Any],
        num_workers: int,
        batch_size: int,
        preprocess_params: dict[str, Any],
        forward_params: dict[str, Any],
        postprocess_params: dict[str, Any],
    ) -> Iterator[Any]:
        """Yield each input's answers. The base class would keep all of an input's windows."""
        windows = (
            (index, window)
            for index, example in enumerate(inputs)
            for window in self.preprocess(example, **preprocess_params)
        )

        def outputs() -> Iterator[tuple[int, Any]]:
            while batch := list(islice(windows, batch_size)):
                indexes, rows = zip(*batch, strict=True)
                logits = self.forward(self._padded(rows))
                yield from zip(indexes, zip(rows, *logits, strict=True), strict=True)

        for _, own in groupby(outputs(), key=lambda pair: pair[0]):
            yield self.postprocess((output for _, output in own), **postprocess_params)

    def preprocess(
        self, example: Any, doc_stride: int | None = None, max_seq_len: int | None = None
    ) -> Iterator["_Window"]:
        tokenizer = self.tokenizer
        fields = example if isinstance(example, dict) else {}
        question, context = fields.get("question", ""), fields.get("context", "")
        if not all(isinstance(text, str) and text.strip() for text in (question, context)):
            raise ValueError('each input must be like {"question": "...", "context": "..."}')
        length, stride = window_sizes(tokenizer, max_seq_len, doc_stride)
        frame = _Frame(tokenizer, list(islice(_tokens(tokenizer, question), length)))
        room = length - frame.length
        unread = _tokens(tokenizer, context)
        # One token more than a window takes is held, which shows whether another window follows.
        held = list(islice(unread, max(room, 0) + 1))
        if len(held) > room and not 0 <= stride < room:
            raise ValueError("the question leaves no room: raise max_seq_len, or lower doc_stride")
        while len(held) > room:
            yield _Window(frame, held[:room], context)
            held = [*held[room - stride :], *islice(unread, room - stride)]
        yield _Window(frame, held, context)

    def _padded(self, windows: Iterable["_Window"]) -> dict[str, torch.Tensor]:
        rows = [window.inputs for window in windows]
        fillers = {"input_ids": self.tokenizer.pad_token_id or 0}
        return {
            name: pad_sequence(
                [row[name] for row in rows], batch_first=True, padding_value=fillers.get(name, 0)
            )
            for name in rows[0]
        }

    def _forward(self, inputs: Any) -> Any:
        output = self.model(**inputs)
        return output.start_logits, output.end_logits

    def postprocess(
        self,
        outputs: Iterable[tuple["_Window", torch.Tensor, torch.Tensor]],
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Any:
        if min(top_k, max_answer_len) < 1:
            raise ValueError("top_k and max_answer_len must be at least 1")
        # Several spans may grow into the same words, whose scores then add up.
        count = 2 * top_k + 10 if align_to_words else top_k
        kept = max(_KEPT_ANSWERS, count)
        answers: dict[int, _Answer] = {}  # The keys are hashes, since an answer may be long.
        no_answer, context = 1.0, ""
        for window, start_logits, end_logits in outputs:
            context = window.context
            starts, ends = window.softmax(start_logits), window.softmax(end_logits)
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            for score, first, last in window.best_spans(starts, ends, count, max_answer_len):
                start, end = window.characters(first, last, align_to_words)
                key = hash(context[start:end].lower())
                answers.setdefault(key, _Answer(0.0, start, end)).score += score
            if len(answers) > 2 * kept:
                answers = dict(heapq.nlargest(kept, answers.items(), lambda pair: pair[1].score))
        found = list(answers.values())
        if handle_impossible_answer:
            found.append(_Answer(no_answer, 0, 0))
        best = heapq.nlargest(top_k, found, lambda answer: answer.score)
        replies = [vars(each) | {"answer": context[each.start : each.end]} for each in best]
        return replies[0] if len(replies) == 1 else replies


@dataclass
class _Answer:
    score: float
    start: int
    end: int


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    word: int  # The tokens of one word share this number.


def _tokens(tokenizer: Any, text: str) -> Iterator[_Token]:
    """Yield a text's tokens, holding only those of one piece at a time."""
    word = 0
    for begin in range(0, len(text) + 1, _PIECE_CHARS):
        origin = max(begin - _MARGIN_CHARS, 0)
        piece = text[origin : begin + _PIECE_CHARS + _MARGIN_CHARS]
        encoding = tokenizer(piece, add_special_tokens=False, verbose=False).encodings[0]
        tokens = zip(encoding.ids, encoding.offsets, encoding.word_ids, strict=True)
        previous_word = None
        for token_id, (start, end), word_in_piece in tokens:
            if begin <= origin + start < begin + _PIECE_CHARS:
                word += word_in_piece != previous_word
                yield _Token(token_id, origin + start, origin + end, word)
            previous_word = word_in_piece


class _Frame:
    """What all windows of one input have in common: the question and the special tokens."""

    def __init__(self, tokenizer: Any, question: list[_Token]) -> None:
        self.cls_id = tokenizer.cls_token_id
        self._question = [token.id for token in question]
        self._context_side = 1 if tokenizer.padding_side == "right" else 0
        # A sample pair shows where the tokenizer puts each text, and with which type of token.
        sample = tokenizer("a", "a")
        self._parts: list[tuple[int | None, dict[str, list[int]]]] = []
        for side, run in groupby(enumerate(sample.sequence_ids()), key=lambda pair: pair[1]):
            places = [place for place, _ in run]
            columns = {name: [row[place] for place in places] for name, row in sample.items()}
            self._parts.append((side, columns))
        self.length = len(self.around([])[0]["input_ids"])

    def around(self, context: list[int]) -> tuple[dict[str, list[int]], int]:
        """Return the model's inputs for these ids of a context, and the place of the first one."""
        inputs: dict[str, list[int]] = {name: [] for name in self._parts[0][1]}
        offset = 0
        for side, columns in self._parts:
            if side == self._context_side:
                offset = len(inputs["input_ids"])
            ids = context if side == self._context_side else self._question
            for name, values in columns.items():
                if side is None:
                    inputs[name] += values
                else:
                    inputs[name] += ids if name == "input_ids" else values[:1] * len(ids)
        return inputs, offset


class _Window:
    """The question with one part of the context."""

    def __init__(self, frame: _Frame, tokens: list[_Token], context: str) -> None:
        inputs, offset = frame.around([token.id for token in tokens])
        self.inputs = {name: torch.tensor(values) for name, values in inputs.items()}
        self.context = context
        self._tokens = tokens
        self._places = slice(offset, offset + len(tokens))
        self._allowed = torch.tensor([each == frame.cls_id for each in inputs["input_ids"]])
        self._allowed[self._places] = True
        self._word_starts = {token.word: token.start for token in reversed(tokens)}
        self._word_ends = {token.word: token.end for token in tokens}

    def softmax(self, logits: torch.Tensor) -> torch.Tensor:
        """Return probabilities over the context's tokens and the token that means no answer."""
        allowed = self._allowed
        return logits[: len(allowed)].float().masked_fill(~allowed, -torch.inf).softmax(0)

    def best_spans(
        self, starts: torch.Tensor, ends: torch.Tensor, count: int, max_length: int
    ) -> list[tuple[float, int, int]]:
        """Return the `count` best answers, each as its score, its first token and its last."""
        width = min(max_length, len(self._tokens))
        if not width:
            return []
        # Row i holds the scores of the spans that start at token i, from the shortest on.
        following = torch.nn.functional.pad(ends[self._places], (0, width - 1)).unfold(0, width, 1)
        scores = (starts[self._places, None] * following).flatten()
        best = scores.topk(min(count, len(scores)))
        spans = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        return [(score, at // width, at // width + at % width) for score, at in spans if score]

    def characters(self, first: int, last: int, whole_words: bool) -> tuple[int, int]:
        """Return where a span of tokens starts and ends in the context's text."""
        head, tail = self._tokens[first], self._tokens[last]
        if whole_words:
            return self._word_starts[head.word], self._word_ends[tail.word]
        return head.start, tail.end
