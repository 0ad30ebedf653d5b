"""However inputs share a call of a model, each gets the output that it would have got alone."""

import functools
import json
import platform
import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import pretrained as hub
from support import tiny_tasks
from support.defaults import backend_for, request
from support.pretrained import TEXTS, assert_same

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.encoding.encoder import Encoder, OutputKind, PaddedEncoder
from sageserve.backends.huggingface.encoding.fused import FusedEncoder, can_fuse
from sageserve.backends.huggingface.encoding.packed import PackedEncoder
from sageserve.backends.huggingface.encoding.proof import proven_encoder

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "vocab_size": 30522,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
WORDS = ["a", "good", "bad", "day", "night", "is", "was", "[PAD]", "[SEP]", "[MASK]"]
ESM = {"token_dropout": True, "mask_token_id": 103, "use_cache": False, "type_vocab_size": 0}
IS_X86 = platform.machine() == "x86_64"
PACKED, PADDED, ALONE = PackedEncoder, PaddedEncoder, Encoder


@functools.cache
def tokenizer(has_types):
    names = ["input_ids", "token_type_ids", "attention_mask"][:: 1 if has_types else 2]
    folder = hub.downloaded(hub.MASKED)
    return transformers.AutoTokenizer.from_pretrained(folder, model_input_names=names)


def pipeline_for(network, output, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{network}Config")(**SIZES | options)
    is_classifier = output is OutputKind.LOGITS
    kind = (
        transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModel
    )
    words = tokenizer(getattr(config, "type_vocab_size", 0) > 1)
    return transformers.pipeline(
        "feature-extraction", kind.from_config(config).eval(), tokenizer=words
    )


def random_rows(pipeline, count=24):
    """Texts and pairs, far longer than the load's trial, and in all longer than the positions."""
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.choice([0, 1, 5, 12, 30, 110])))

    return [dict(pipeline.tokenizer(text(), rng.choice([None, text()]))) for _ in range(count)]


def alone(pipeline, row, output):
    result = pipeline.model(**{name: torch.tensor([each]) for name, each in row.items()})[0][0]
    return result[:1] if output is OutputKind.FIRST_TOKEN else result


@pytest.mark.parametrize(
    ("network", "options", "output", "best"),
    [
        *(("Bert", {}, output, PACKED) for output in OutputKind),
        *(("Roberta", {}, output, PACKED) for output in OutputKind),
        ("DistilBert", {"hidden_dim": 32}, OutputKind.LOGITS, PACKED),
        ("Electra", {"embedding_size": 8}, OutputKind.LOGITS, PACKED),
        *(("ModernBert", {"local_attention": 80}, output, PACKED) for output in OutputKind),
        ("ModernBert", {"classifier_pooling": "mean"}, OutputKind.LOGITS, PADDED),
        (
            "Qwen3",
            {"num_key_value_heads": 1, "head_dim": 8, **WINDOWS},
            OutputKind.EVERY_TOKEN,
            PACKED,
        ),
        ("Qwen3", {"num_key_value_heads": 1, "head_dim": 8}, OutputKind.LOGITS, PADDED),
        ("Gemma2", {"num_key_value_heads": 1, "head_dim": 8}, OutputKind.EVERY_TOKEN, PADDED),
        ("Albert", {"embedding_size": 8}, OutputKind.LOGITS, PADDED),
        ("Esm", ESM, OutputKind.LOGITS, ALONE if hub.IS_VERSION_4 else PADDED),
        ("MPNet", {}, OutputKind.EVERY_TOKEN, PADDED),
        ("DebertaV2", {"pooler_hidden_size": 32}, OutputKind.LOGITS, PADDED),
        ("ConvBert", {"embedding_size": 32}, OutputKind.EVERY_TOKEN, ALONE),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
@torch.no_grad()
def test_each_network_shares_calls_in_the_best_way_that_is_right(network, options, output, best):
    pipeline = pipeline_for(network, output, **options)
    encoder = proven_encoder(pipeline, output, [PACKED, PADDED])
    # Few networks of transformers 4 take an attention function.
    assert type(encoder) is best or (hub.IS_VERSION_4 and (best, type(encoder)) == (PACKED, PADDED))
    assert_like_alone(encoder, pipeline)


def assert_like_alone(encoder, pipeline):
    rows = random_rows(pipeline)
    outputs = dict(encoder.run(rows))
    for index, row in enumerate(rows):
        wanted = alone(pipeline, row, encoder.output)
        torch.testing.assert_close(outputs[index], wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(hub.IS_VERSION_4 or not IS_X86, reason="Nothing is fused there.")
@pytest.mark.parametrize("output", OutputKind)
@pytest.mark.parametrize(
    "network", ["Bert", "Camembert", "DistilBert", "Electra", "Roberta", "XLMRoberta"]
)
@torch.no_grad()
def test_fused_layers_give_the_models_own_output(network, output):
    pipeline = pipeline_for(network, output, layer_norm_eps=0.01)
    for name, parameter in pipeline.model.named_parameters():
        if "bias" in name or "norm" in name.lower():  # These begin as zeros and ones.
            parameter.add_(torch.randn_like(parameter) / 4)
    assert can_fuse(pipeline.model, 2**30) and not can_fuse(pipeline.model, 2**20)
    encoder = proven_encoder(pipeline, output, [FusedEncoder])
    assert type(encoder) is FusedEncoder
    assert_like_alone(encoder, pipeline)


def test_a_model_among_many_keeps_no_copy_of_its_weights():
    model = tiny_tasks.Served("text-classification", multi_model=True)
    assert model.executor.backend.capabilities.grouping in (PACKED.grouping, PADDED.grouping)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_head_that_reads_all_tokens_is_seen_however_little_they_matter(dtype):
    pipeline = pipeline_for("ModernBert", OutputKind.LOGITS, classifier_pooling="mean")
    pipeline.model.to(dtype).classifier.weight.data *= 1e-6
    assert type(proven_encoder(pipeline, OutputKind.LOGITS, [PACKED, PADDED])) is not PACKED


@pytest.mark.skipif(hub.IS_VERSION_4, reason="Its BERT takes no attention function.")
@pytest.mark.parametrize("name", [hub.SENTIMENT, hub.SENTENCES, hub.ENTITIES])
def test_the_usual_models_are_packed_and_fused(name):
    backend = backend_for(hub.downloaded(name), HuggingFaceBackend)
    assert backend.capabilities.grouping == (FusedEncoder if IS_X86 else PACKED).grouping


@pytest.mark.skipif(hub.IS_VERSION_4, reason="Its BERT takes no attention function.")
@torch.no_grad()
def test_an_overflow_in_one_input_leaves_its_neighbours_alone():
    pipeline = pipeline_for("Bert", OutputKind.LOGITS)
    encoder = PackedEncoder(pipeline, OutputKind.LOGITS)
    sound, broken = (dict(pipeline.tokenizer(text)) for text in ("a day", "a zebra"))
    pipeline.model.get_input_embeddings().weight[broken["input_ids"][2]] = torch.inf
    outputs = dict(encoder.run([sound, broken]))
    assert outputs[1].isnan().all()
    torch.testing.assert_close(outputs[0], alone(pipeline, sound, OutputKind.LOGITS))


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("text-classification", [{}, {"top_k": 2}, {"padding": "max_length", "max_length": 40}]),
        ("token-classification", [{}, {"aggregation_strategy": "first"}]),
        (
            "zero-shot-classification",
            [{"candidate_labels": ["a", "b c"]}, {"candidate_labels": "d"}],
        ),
    ],
)
def test_requests_with_other_parameters_share_a_call_with_no_padding(task, parameters):
    model = tiny_tasks.Served(task, batch_size=16)
    calls = [(text, each) for text in TEXTS[:3] for each in parameters]
    requests = [request(json.dumps({"inputs": t, "parameters": p}).encode()) for t, p in calls]
    replies = dict(model.executor.run(requests))
    if not hub.IS_VERSION_4:
        assert len(model.calls) == 1 + 3 * ("padding" in parameters[-1])
        tokens = sum(each.usage.input_tokens for each in requests)
        assert sum(rows * length for rows, length in model.calls) == tokens
    library = transformers.pipeline(task, str(tiny_tasks.saved(task)))
    for sent, (text, each) in zip(requests, calls, strict=True):
        assert_same(json.loads(replies[sent].body), library(text, **each))


def test_a_text_is_tokenised_once(monkeypatch):
    model, calls = tiny_tasks.Served("text-classification"), []
    kind = type(model.pipeline.tokenizer)
    original = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *a, **k: calls.append(a) or original(*a, **k))
    model.ask(TEXTS[:3], truncation=True)
    assert len(calls) == 3


def test_a_request_too_large_to_keep_its_tokens_gets_the_same_answers():
    model, text = tiny_tasks.served("text-classification"), "a dull film " * 20
    answers = model.ask([text, "good"] * 2300)
    assert_same(answers[-2:], answers[:2])


@pytest.mark.parametrize("kind", [dict, transformers.utils.ModelOutput])
def test_a_scripts_head_is_read_by_the_name_of_its_logits(kind):
    pipeline = transformers.pipeline(
        "text-classification", str(tiny_tasks.saved("text-classification"))
    )
    pipeline.model.register_forward_hook(lambda *call: kind(other=-call[-1][0], logits=call[-1][0]))
    script = SimpleNamespace(model_fn=lambda model_dir: pipeline)
    model = tiny_tasks.Served("text-classification", script=script)
    assert_same(model.ask(TEXTS[:3]), [pipeline(text)[0] for text in TEXTS[:3]])
