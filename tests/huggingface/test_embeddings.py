"""Each key of a sentence-transformers folder gives that library's vector, or a refusal."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.defaults import backend_for
from support.pretrained import TEXTS, assert_same
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.errors import ModelError

BERT, LIBRARY = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE, NORMALIZE = (f"{name}/config.json" for name in ("Pooling", "Dense", "Normalize"))
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
PROMPTS = {"prompts": {"query": "Find this: ", "document": None}, "default_prompt_name": "query"}
MODES = ["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{{ m.content if m.content is string else m.content[0].text + '!' }}\n{% endfor %}"
    "{% if add_generation_prompt %}In a word:{% endif %}"
)
HARMLESS = {
    "model_args": {"add_pooling_layer": False},
    "tokenizer_args": {"padding_side": "left"},
    "config_args": None,
}
NEW_IN_6 = r'query_length|use_residual|Normalize/config.json": {"module_input_name'
INPUTS = [*TEXTS, "  Spaces Around \n", "ΟΔΟΣ<end>", " long " * 80]


def saved_by(version):
    return {"__version__": {"sentence_transformers": version}}


def chat(kind, **options):
    return {
        "modality_config": {"text": FORWARD, "message": FORWARD | {"format": kind}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": options},
    }


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """A tiny model that has a token for each byte, and one that ends each text."""
    folder = tmp_path_factory.mktemp("transformer")
    end = "<end>"
    vocabulary = [end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        **sizes, vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=96
    )
    transformers.BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def make(transformer, tmp_path):
    """Writes a folder with these configs. Its modules come in the order of their configs."""

    def write(configs):
        for file in transformer.iterdir():
            (tmp_path / file.name).symlink_to(file)
        configs = configs | {POOLING: {"embedding_dimension": 8} | configs.get(POOLING, {})}
        names = [name.partition("/")[0] for name in configs if "/" in name]
        configs["modules.json"] = [
            {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
            for name, path in [("Transformer", ""), *zip(names, names, strict=True)]
        ]
        for name, config in configs.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(config))
        if dense := configs.get(DENSE):
            torch.manual_seed(0)
            width = dense["out_features"]
            weights = {"linear.weight": torch.randn(width, 8), "linear.bias": torch.randn(width)}
            if dense.get("use_residual") and width != 8:
                weights["residual.weight"] = torch.randn(width, 8)
            halves = {name: each.half() for name, each in weights.items()}
            save_file(halves, tmp_path / "Dense/model.safetensors")
        return tmp_path

    return write


def dense(width, **keys):
    return {"in_features": 8, "out_features": width, **keys}


def embed(backend, inputs, **parameters):
    return backend.predict([{"inputs": inputs, "parameters": parameters}])[0]


@pytest.mark.parametrize(
    "configs",
    [
        {},
        {POOLING: {"pooling_mode": MODES}, LIBRARY: PROMPTS},
        {POOLING: {"pooling_mode": MODES, "include_prompt": False}, LIBRARY: PROMPTS},
        {POOLING: {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}},
        {"sentence_xlm-roberta_config.json": {"max_seq_length": 20, "do_lower_case": True}},
        {BERT: {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 12}}},
        {BERT: {"processing_kwargs": {"text": {"max_length": 7, "add_special_tokens": False}}}},
        {BERT: {"query_length": 4, "unpad_inputs": False}, LIBRARY: {"truncate_dim": 6}},
        {BERT: chat("flat", add_generation_prompt=True), LIBRARY: PROMPTS},
        {BERT: chat("structured", add_generation_prompt=True, restore_suffix=False)},
        {POOLING: {}, DENSE: dense(5, use_residual=True), NORMALIZE: {}},
        {POOLING: {}, DENSE: dense(8, use_residual=True, activation_function="torch.nn.GELU")},
        {DENSE: dense(5, module_input_name="token_embeddings")},
        {NORMALIZE: {"module_input_name": "token_embeddings"}, POOLING: {"pooling_mode": "max"}},
        {POOLING: {}, NORMALIZE: {"module_input_name": "token_embeddings"}},
    ],
)
def test_the_vector_is_the_librarys(make, configs):
    library = pytest.importorskip("sentence_transformers")
    if library.__version__.startswith("5.") and re.search(NEW_IN_6, json.dumps(configs)):
        pytest.skip("This key needs sentence-transformers 6.")
    folder = make(configs)
    backend = backend_for(folder, HuggingFaceBackend)
    original = library.SentenceTransformer(str(folder))
    more = {"normalize_embeddings": True, "truncate_dim": 4, "prompt": "Find: "}
    for parameters in ({}, more, {"prompt_name": "document"}):
        assert_same(embed(backend, INPUTS, **parameters), original.encode(INPUTS, **parameters))


@pytest.mark.parametrize(
    ("configs", "seen"),
    [
        ({}, " A b <end>"),
        ({"sentence_xlnet_config.json": {"do_lower_case": True}}, " a b <end>"),
        ({BERT: {"processing_kwargs": {"text": {"max_length": 3}}}}, " A<end>"),
        ({BERT: HARMLESS, LIBRARY: {"max_seq_length": 3} | saved_by("2.7.0")}, " A b <end>"),
        ({BERT: chat("flat"), LIBRARY: PROMPTS}, "system: Find this: \nuser:  A b \n"),
        ({BERT: chat("structured") | {"max_seq_length": 10}}, "user:  A!\n"),
    ],
)
def test_the_vector_is_the_mean_over_what_the_model_should_see(make, configs, seen):
    backend = backend_for(make(configs), HuggingFaceBackend)
    pipeline = backend.model
    tokens = pipeline.tokenizer(seen, add_special_tokens=False, return_tensors="pt")
    assert_same(embed(backend, " A b "), pipeline.model(**tokens)[0][0].mean(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_half_precision(make, dtype):
    folder = make({POOLING: {"pooling_mode": "weightedmean"}, DENSE: dense(5), NORMALIZE: {}})
    pipeline = backend_for(folder, HuggingFaceBackend).model
    exact = pipeline(TEXTS[1])
    pipeline.model.to(dtype)
    assert pipeline(TEXTS[1]) == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize(
    ("configs", "named"),
    [
        ({BERT: {"later_key": 1}}, "later_key"),
        ({BERT: {"max_seq_length": "128"}}, "'128' as a length"),
        ({BERT: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({BERT: {"modality_config": {"text": FORWARD | {"method": "other"}}}}, "other"),
        ({BERT: {"modality_config": {"text": FORWARD, "image": FORWARD}}}, "image"),
        ({BERT: {"processing_kwargs": {"text": {"padding": "max_length"}}}}, "padding"),
        ({BERT: chat("flat", max_length=4)}, "max_length"),
        ({BERT: {"config_args": {"is_decoder": True}}}, "is_decoder"),
        ({LIBRARY: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({LIBRARY: {"later_key": 1} | saved_by("6.10.0.dev0")}, "later_key"),
        ({LIBRARY: {"default_prompt_name": "absent"}}, "absent"),
        ({LIBRARY: {"requirements": {"pytorch": ">=99"}}}, "torch>=99"),
        ({POOLING: {"pooling_mode": "median"}}, "median"),
        ({POOLING: {}, DENSE: dense(5, module_output_name="other")}, "module_output_name"),
        ({POOLING: {}, DENSE: dense(5, activation_function="own.Tanh")}, "own.Tanh"),
        ({DENSE: dense(5)}, "before its pooling"),
    ],
)
def test_anything_else_is_refused_by_name(make, configs, named):
    with pytest.raises(ModelError, match=named):
        backend_for(make(configs), HuggingFaceBackend)


def test_a_text_with_no_token_never_gets_its_neighbours_vector(make):
    bare = {"processing_kwargs": {"text": {"add_special_tokens": False}}}
    backend = backend_for(make({BERT: bare, POOLING: {"pooling_mode": "cls"}}), HuggingFaceBackend)
    empty, sound = backend.predict([{"inputs": ""}, {"inputs": "a b"}])
    assert "The text is empty" in str(empty.error)
    assert_same(sound, backend.model("a b"))
