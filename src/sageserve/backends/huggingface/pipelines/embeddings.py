"""Serves a sentence-transformers folder without that library."""

import functools
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers
from transformers import Pipeline

from sageserve.backends.huggingface.encoding.encoder import Row
from sageserve.backends.huggingface.pipelines import sentence_modules
from sageserve.backends.huggingface.pipelines.base import OwnPipeline
from sageserve.backends.huggingface.pipelines.sentence_modules import SENTENCE, TOKENS


class SentenceEmbeddings(OwnPipeline, Pipeline):  # type: ignore[misc]
    """Makes one vector for each text, by the modules that the folder's modules.json lists."""

    def __init__(self, *, model: Any, tokenizer: Any, **parts: Any) -> None:
        folder = Path(model.name_or_path)
        self._modules = sentence_modules.read_modules(folder)
        self._text = sentence_modules.read_text_settings(folder)
        self._library = sentence_modules.read_library_settings(folder)
        self.prompts = self._library.prompts
        self.needs_all_tokens = any(module.needs_all_tokens for module in self._modules)
        self._prompt_length = functools.lru_cache(maxsize=16)(self._count_prompt)
        positions = getattr(model.config, "max_position_embeddings", -1)
        limit = min(each for each in (tokenizer.model_max_length, positions) if each > 0)
        self.max_length = self._text.max_length or limit
        if self._text.lowercases:
            _make_lowercase(tokenizer)
        super().__init__(model=model, tokenizer=tokenizer, **parts)

    def prompt_for(self, prompt: str | None, prompt_name: str | None) -> str:
        """Return the text that goes before each input of a call with these parameters."""
        if prompt is not None:
            return prompt
        if prompt_name is None:
            return self._library.default_prompt
        if prompt_name not in self.prompts:
            raise ValueError(f"prompt_name must be one of {list(self.prompts)}")
        return self.prompts[prompt_name]

    def shorten_to(self, tokens: int) -> None:
        """Cut texts to at most so many tokens from now on."""
        self.max_length = min(self.max_length, tokens)

    def tokenize(self, text: str, prompt: str) -> Row:
        """Return all tokens of a text with its prompt and chat template."""
        return self._tokenize(self._render(text, prompt))

    def tokenize_and_cut(self, text: str, prompt: str) -> Row:
        """Return as many of those tokens as the model reads."""
        row = self._tokenize(self._render(text, prompt), **self._truncation)
        ids = row["input_ids"]
        restores_ending = self._text.template_options.get("restore_suffix", True)
        # A cut may have taken off the end of the chat template, which is then put back.
        if self._text.chat_format and restores_ending and len(ids) == self.max_length:
            ending = self._template_ending(prompt)[-len(ids) :]
            ids[len(ids) - len(ending) :] = ending
        return row

    def pool(self, tokens: torch.Tensor, prompt: str, may_normalize: bool = True) -> torch.Tensor:
        """Pool the tokens' vectors into one. A last Normalize module can be left out."""
        modules = self._modules
        if modules[-1].normalizes and not may_normalize:
            modules = modules[:-1]
        features, prompt_length = {TOKENS: tokens}, self._prompt_length(prompt)
        for module in modules:
            features[module.writes] = module.run(features[module.reads], prompt_length)
        return features[SENTENCE]

    def resize(
        self, vector: torch.Tensor, truncate_dim: int | None, normalize_embeddings: bool
    ) -> list[float]:
        """Shorten a vector, and then scale it to unit length, as far as that is asked for."""
        vector = vector[: truncate_dim or self._library.dimensions]
        if normalize_embeddings:
            vector = torch.nn.functional.normalize(vector, dim=0)
        return vector.tolist()

    def _sanitize_parameters(
        self, prompt: str | None = None, prompt_name: str | None = None, **rest: Any
    ) -> tuple[Any, Any, Any]:
        rest.pop("truncation", None)  # sentence-transformers always cuts a long text.
        if (rest.get("truncate_dim") or 0) < 0:
            raise ValueError("truncate_dim must be at least 1")
        prompt = self.prompt_for(prompt, prompt_name)
        return {"prompt": prompt}, {}, {**rest, "prompt": prompt}

    def preprocess(self, text: Any, prompt: str) -> Any:
        if not isinstance(text, str):
            raise TypeError("inputs must be a text or a list of texts")
        row = self.tokenize_and_cut(text, prompt)
        return {name: torch.tensor([column]) for name, column in row.items()}

    def _forward(self, inputs: Any) -> Any:
        return {"tokens": self.model(**inputs)[0], "mask": inputs["attention_mask"]}

    def postprocess(
        self,
        outputs: Any,
        prompt: str,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Any:
        tokens = outputs["tokens"][0][outputs["mask"][0].bool()].float()
        return self.resize(self.pool(tokens, prompt), truncate_dim, normalize_embeddings)

    @property
    def _truncation(self) -> dict[str, Any]:
        """The tokenizer's options that cut a text. A tokenizer with no limit has a huge one."""
        return {"truncation": True, "max_length": min(self.max_length, 2**31)}

    def _render(self, text: str, prompt: str) -> str:
        """Put the prompt before a text, or both into the chat template if the model uses one."""
        if not self._text.chat_format:
            return prompt + text
        turns = {"system": prompt, "user": text} if prompt else {"user": text}
        is_flat = self._text.chat_format == "flat"
        chat = [
            {"role": role, "content": said if is_flat else [{"type": "text", "text": said}]}
            for role, said in turns.items()
        ]
        options = self._text.template_options
        return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **options))

    def _tokenize(self, rendered: str, **options: Any) -> Row:
        adds = self._text.adds_special_tokens and not self._text.chat_format
        options |= {"add_special_tokens": adds, "return_attention_mask": True, "verbose": False}
        return dict(self.tokenizer(rendered, **options))

    def _count_prompt(self, prompt: str) -> int:
        """Count the tokens that a pooling may leave out as the prompt's."""
        if not prompt or self._text.chat_format:
            return 0
        ids = self._tokenize(prompt, **self._truncation)["input_ids"]
        has_end_token = bool(ids) and ids[-1] in self.tokenizer.all_special_ids
        return len(ids) - 1 if has_end_token else len(ids)

    def _template_ending(self, prompt: str) -> list[int]:
        """Return the tokens that the chat template puts after any text."""
        short, long = (self.tokenize(text, prompt)["input_ids"] for text in ("0", "1 2 3 4"))
        pairs = enumerate(zip(reversed(short), reversed(long), strict=False))
        shared = next((count for count, (one, other) in pairs if one != other), 0)
        return short[len(short) - shared :]


def _make_lowercase(tokenizer: Any) -> None:
    """Have a tokenizer lowercase its texts, apart from the special tokens in them."""
    if not tokenizer.is_fast:
        raise sentence_modules.UnsupportedSetting("do_lower_case with a slow tokenizer")
    backend = tokenizer.backend_tokenizer
    later = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
