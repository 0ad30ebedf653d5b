"""Our image pipelines on tiny seeded models: against transformers 4, and against the bare model."""

import base64

import numpy as np
import pytest
import torch
import transformers
from support import pretrained as hub
from support.defaults import backend_for
from support.pretrained import assert_same, picture, saved

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.pipelines.images import (
    ImageToImage,
    ImageToText,
    VisualQuestionAnswering,
)

version_4 = pytest.mark.skipif(not hub.IS_VERSION_4, reason="Only transformers 4 has the original.")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "is", "it", *"abcdefghijkl"]
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "initializer_range": 0.5,
}
VISION = LAYERS | {"image_size": 32, "patch_size": 16}
TEXT = LAYERS | {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
SQUARE = {"height": 32, "width": 32}
OURS = {
    "image-to-text": ImageToText,
    "visual-question-answering": VisualQuestionAnswering,
    "image-to-image": ImageToImage,
}


def blip(kind):
    config = transformers.BlipConfig(
        text_config=TEXT | {"sep_token_id": 3}, vision_config=VISION, initializer_range=0.5
    )
    return kind(config), transformers.BlipImageProcessor(size=SQUARE)


def git():
    model = transformers.GitForCausalLM(transformers.GitConfig(vision_config=VISION, **TEXT))
    return model, transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)


def encoder_decoder():
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), transformers.BertConfig(**TEXT)
    )
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=2, suppress_tokens=list(range(5)))
    return model, transformers.ViTImageProcessor(size=SQUARE)


def vilt():
    config = transformers.ViltConfig(**TEXT | VISION, id2label=dict(enumerate("abcdefg")))
    processor = transformers.ViltImageProcessor(size={"shortest_edge": 32}, size_divisor=16)
    return transformers.ViltForQuestionAnswering(config), processor


def swin():
    config = transformers.Swin2SRConfig(embed_dim=8, depths=[1], num_heads=[1])
    return transformers.Swin2SRForImageSuperResolution(config), transformers.Swin2SRImageProcessor()


MODELS = {
    "blip": lambda: blip(transformers.BlipForConditionalGeneration),
    "blip-answers": lambda: blip(transformers.BlipForQuestionAnswering),
    "git": git,
    "encoder-decoder": encoder_decoder,
    "vilt": vilt,
    "swin": swin,
}


def save(name, folder):
    torch.manual_seed(0)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder, model_input_names=names)
    model, processor = MODELS[name]()
    for part in (model, processor) if name == "swin" else (model, processor, tokenizer):
        part.save_pretrained(folder)
    return folder


def encoded(image):
    return base64.b64encode(saved(image)).decode()


def predict(backend, inputs, **parameters):
    return backend.predict([{"inputs": inputs, "parameters": parameters}])[0]


def both(task, folder):
    original = transformers.pipeline(task, str(folder), device="cpu")
    parts = {name: getattr(original, name) for name in ("model", "tokenizer", "image_processor")}
    return OURS[task](**parts, task=task, device="cpu"), original


@version_4
@pytest.mark.parametrize("name", ["blip", "git", "encoder-decoder"])
def test_captions_are_those_of_transformers_4(tmp_path, name):
    ours, original = both("image-to-text", save(name, tmp_path))
    beams = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 4}
    calls = [(picture(), {}), ([picture(), picture(1)], {"generate_kwargs": beams})]
    if name != "encoder-decoder":
        calls.append((picture(), {"prompt": "it is", "max_new_tokens": 5}))
    for inputs, parameters in calls:
        assert ours(inputs, **parameters) == original(inputs, **parameters)


@version_4
@pytest.mark.parametrize("name", ["vilt", "blip-answers"])
def test_answers_are_those_of_transformers_4(tmp_path, name):
    ours, original = both("visual-question-answering", save(name, tmp_path))
    pair = {"image": picture(), "question": "what is it"}
    images = [picture(), picture(1)]
    for inputs in [(pair,), ([pair],), (picture(), "is it"), (images, ["is it", "what"])]:
        assert_same(ours(*inputs), original(*inputs))
    assert_same(ours(pair, top_k=99), original(pair, top_k=99))


@version_4
def test_images_are_those_of_transformers_4(tmp_path):
    ours, original = both("image-to-image", save("swin", tmp_path))
    assert ours(picture()) == original(picture())
    assert ours([picture(), picture(1)]) == original([picture(), picture(1)])


@pytest.mark.parametrize(
    ("name", "task"),
    [("blip", "image-to-text"), ("git", "image-to-text"), ("encoder-decoder", None)],
)
def test_a_caption_is_what_the_model_generates(tmp_path, name, task):
    backend = backend_for(save(name, tmp_path), HuggingFaceBackend, hf_task=task)
    pipeline = backend.model
    pixels = pipeline.image_processor(picture(), return_tensors="pt")["pixel_values"]
    (ids,) = pipeline.model.generate(pixel_values=pixels, max_new_tokens=6)
    text = pipeline.tokenizer.decode(ids, skip_special_tokens=True)
    assert text
    assert predict(backend, encoded(picture()), max_new_tokens=6) == [{"generated_text": text}]


def test_known_answers_are_ranked(tmp_path):
    backend = backend_for(save("vilt", tmp_path), HuggingFaceBackend)
    pipeline = backend.model
    scores = pipeline.model(
        **pipeline.tokenizer("is it", return_tensors="pt"),
        **pipeline.image_processor(picture(), return_tensors="pt"),
    ).logits[0]
    best = {"score": scores.max().sigmoid().item(), "answer": "abcdefg"[scores.argmax()]}
    got = predict(backend, {"image": encoded(picture()), "question": "is it"}, top_k=1)
    assert_same(got, [best])


def test_the_options_of_generate_reach_an_answer(tmp_path):
    backend = backend_for(save("blip-answers", tmp_path), HuggingFaceBackend, hf_task="vqa")
    options = {"max_new_tokens": 3, "suppress_tokens": list(range(5))}
    (result,) = backend.model(picture(), "is it", generate_kwargs=options)
    assert len(result["answer"].split()) == 3


def test_an_image_is_what_the_model_reconstructs(tmp_path):
    backend = backend_for(save("swin", tmp_path), HuggingFaceBackend)
    pipeline = backend.model
    output = pipeline.model(**pipeline.image_processor(picture(), return_tensors="pt"))
    wanted = output.reconstruction[0].detach().clamp(0, 1).permute(1, 2, 0) * 255
    assert np.allclose(predict(backend, encoded(picture())), wanted, atol=0.501)
