"""The image pipelines that transformers 5 has dropped, with the replies of transformers 4.57."""

from typing import Any

import torch
from PIL import Image
from transformers import Pipeline
from transformers.image_utils import load_image

from sageserve.backends.huggingface.pipelines.base import (
    OwnPipeline,
    default_length,
    generation_options,
)


class ImagePipeline(OwnPipeline, Pipeline):  # type: ignore[misc]
    """The base of our pipelines that take an image."""

    _load_image_processor = True

    def _pixels(self, image: Any, timeout: float | None, **options: Any) -> Any:
        image = load_image(image, timeout=timeout)
        pixels = self.image_processor(images=image, return_tensors="pt", **options)
        return pixels.to(self.model.dtype)


class ImageReader(ImagePipeline):
    """The base of our pipelines that may generate text about an image."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        # These lie over the model's `generation_config`, and under a call's own options.
        self.generation_defaults: dict[str, Any] = {}
        if self.model.can_generate():
            self.generation_defaults = default_length(self.model, {})

    def _sanitize_parameters(
        self, max_new_tokens: int | None = None, generate_kwargs: Any = None, **rest: Any
    ) -> tuple[Any, Any, Any]:
        options = dict(generate_kwargs or {})
        if max_new_tokens is not None:
            if "max_new_tokens" in options:
                raise ValueError("max_new_tokens is also in generate_kwargs: give it once")
            options["max_new_tokens"] = max_new_tokens
        given = {name: value for name, value in rest.items() if value is not None}
        ranking = {"top_k": given.pop("top_k")} if "top_k" in given else {}
        return given, options, ranking

    def _forward(self, inputs: Any, **options: Any) -> Any:
        options = generation_options(self.generation_defaults, options)
        return {"sequences": self.model.generate(**inputs, **options)}

    def _texts(self, outputs: Any) -> list[str]:
        return list(self.tokenizer.batch_decode(outputs["sequences"], skip_special_tokens=True))


class ImageToText(ImageReader):
    """Captions an image, or reads the text in it."""

    def preprocess(self, image: Any, prompt: Any = None, timeout: float | None = None) -> Any:
        if prompt is None:
            return self._pixels(image, timeout)
        if not isinstance(prompt, str):
            raise TypeError("prompt must be one text")
        tokenizer, model_type = self.tokenizer, self.model.config.model_type
        if model_type == "vision-encoder-decoder":
            raise ValueError(f"a {model_type} model takes no prompt")
        if model_type == "pix2struct":  # This model reads its prompt from the image.
            return self._pixels(image, timeout, header_text=prompt)
        if model_type == "git":  # This model continues its prompt, which must have no end token.
            ids = [tokenizer.cls_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]
            return {**self._pixels(image, timeout), "input_ids": torch.tensor([ids])}
        return {**self._pixels(image, timeout), **tokenizer(prompt, return_tensors="pt")}

    def postprocess(self, outputs: Any) -> Any:
        return [{"generated_text": text} for text in self._texts(outputs)]


class VisualQuestionAnswering(ImageReader):
    """Answers a question about an image, by generating the answer or by ranking known ones."""

    def __call__(self, image: Any, question: Any = None, **parameters: Any) -> Any:
        """Take a dict or a list of dicts, or else ask each question about each image."""
        if question is None:
            return super().__call__(image, **parameters)
        images = image if isinstance(image, list) else [image]
        questions = question if isinstance(question, list) else [question]
        pairs = [{"image": each, "question": text} for text in questions for each in images]
        is_one = not (isinstance(image, list) or isinstance(question, list))
        return super().__call__(pairs[0] if is_one else pairs, **parameters)

    def preprocess(
        self, pair: Any, padding: Any = False, truncation: Any = False, timeout: float | None = None
    ) -> Any:
        if not (
            isinstance(pair, dict) and "image" in pair and isinstance(pair.get("question"), str)
        ):
            raise ValueError('each input must be like {"image": ..., "question": "..."}')
        tokens = self.tokenizer(
            pair["question"], padding=padding, truncation=truncation, return_tensors="pt"
        )
        return {**tokens, **self._pixels(pair["image"], timeout)}

    def _forward(self, inputs: Any, **options: Any) -> Any:
        if self.model.can_generate():
            return super()._forward(inputs, **options)
        return {"logits": self.model(**inputs).logits}

    def postprocess(self, outputs: Any, top_k: int = 5) -> Any:
        if "sequences" in outputs:
            return [{"answer": text.strip()} for text in self._texts(outputs)]
        scores = outputs["logits"][0].float().sigmoid()
        best = scores.topk(min(top_k, len(scores)))
        answers = [self.model.config.id2label[index] for index in best.indices.tolist()]
        ranked = zip(best.values.tolist(), answers, strict=True)
        return [{"score": score, "answer": answer} for score, answer in ranked]


class ImageToImage(ImagePipeline):
    """Makes one image from another, such as a larger one."""

    _load_tokenizer = False

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        return parameters, {}, {}

    def preprocess(self, image: Any, timeout: float | None = None) -> Any:
        return self._pixels(image, timeout)

    def _forward(self, inputs: Any) -> Any:
        return {"image": self.model(**inputs).reconstruction}

    def postprocess(self, outputs: Any) -> Any:
        levels = (outputs["image"][0].float().clamp(0, 1) * 255).round().to(torch.uint8)
        return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())
