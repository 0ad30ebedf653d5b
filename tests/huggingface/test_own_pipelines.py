"""Our pipelines, against the libraries whose answers they must give."""

import pytest
import torch
import transformers
from support import pretrained as hub
from support.defaults import backend_for
from support.pretrained import CONTEXT, TEXTS, assert_same, reference

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.grouping import ungroupable_reason
from sageserve.backends.huggingface.own_pipelines import QuestionAnswering, Seq2Seq
from sageserve.backends.huggingface.registry import infer_task
from sageserve.errors import ModelError

version_4 = pytest.mark.skipif(not hub.IS_VERSION_4, reason="Only transformers 4 has the original.")


def ours(kind, original):
    return kind(
        model=original.model, tokenizer=original.tokenizer, task=original.task, device="cpu"
    )


@version_4
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"top_k": 3},
        {"top_k": 4, "handle_impossible_answer": True, "max_answer_len": 2},
        {"top_k": 2, "align_to_words": False},
        {"top_k": 2, "max_seq_len": 32, "doc_stride": 8},
    ],
)
def test_question_answering(parameters):
    original = reference("question-answering", hub.ANSWERS)
    asked = [
        {"question": "Where does the Rhine flow?", "context": CONTEXT},
        {"question": "Who wrote quickly?", "context": " ".join(TEXTS)},
    ]
    for inputs in (asked[0], asked[:1], asked):
        got = ours(QuestionAnswering, original)(inputs, **parameters)
        assert_same(got, original(inputs, **parameters))


@version_4
@pytest.mark.parametrize("task", ["text2text-generation", "summarization", "translation_en_to_de"])
def test_text_to_text(task):
    original = reference(task, hub.T5)
    fresh = transformers.AutoConfig.from_pretrained(hub.downloaded(hub.T5))
    original.model.config.task_specific_params = fresh.task_specific_params  # It edits them.
    two = {"num_return_sequences": 2, "max_new_tokens": 6, "min_length": 0}
    for inputs, parameters in [(CONTEXT, {}), (TEXTS[:2], two), (TEXTS[0], two)]:
        assert ours(Seq2Seq, original)(inputs, **parameters) == original(inputs, **parameters)


def test_another_data_sets_settings_are_not_taken_for_the_tasks():
    folder = hub.downloaded(hub.T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def summary(settings):
        model.config.task_specific_params = settings
        pipeline = Seq2Seq(model=model, tokenizer=tokenizer, task="summarization", device="cpu")
        return pipeline(f"summarize: {CONTEXT}", num_beams=1)

    short = {"max_length": 4}
    assert (
        summary({"summarization_news": short}) == summary({}) != summary({"summarization": short})
    )


@pytest.mark.parametrize(
    "mode", ["mean", "cls", "max", "lasttoken", "weightedmean", ("mean_sqrt_len_tokens", "cls")]
)
def test_sentence_embeddings(tmp_path, mode):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    folder = hub.downloaded(hub.SENTENCES)
    original = library.SentenceTransformer(str(folder))
    if mode != "mean":  # That one is as published, in the older format.
        width = 384 * (1 if isinstance(mode, str) else 2)
        original = library.SentenceTransformer(
            modules=[original[0], Pooling(384, mode), Dense(width, 8)],
            prompts={"query": "query: ", "passage": "passage: "},
            default_prompt_name="query",
        )
        original.max_seq_length = 20
        original.save(str(folder := tmp_path), create_model_card=False)
    backend = backend_for(folder, HuggingFaceBackend)
    more = {"normalize_embeddings": True, "truncate_dim": 4, "prompt": "Find: "}
    for inputs, parameters in [([*TEXTS, " long " * 400], {}), (TEXTS[0], more)]:
        (got,) = backend.predict([{"inputs": inputs, "parameters": parameters}])
        assert_same(got, original.encode(inputs, **parameters))


@pytest.mark.parametrize(
    ("network", "joins"), [("Bert", True), ("ConvBert", False), ("FNet", False)]
)
def test_a_network_that_sees_padding_is_never_padded(network, joins):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "embedding_size": 32, "num_hidden_layers": 2, "vocab_size": 30522}
    config = getattr(transformers, f"{network}Config")(
        **sizes, num_attention_heads=2, initializer_range=0.2
    )
    pipeline = transformers.pipeline(
        "token-classification",
        transformers.AutoModelForTokenClassification.from_config(config).eval(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(hub.downloaded(hub.MASKED)),
    )
    assert (ungroupable_reason(pipeline) is None) is joins


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("BartForConditionalGeneration", "text2text-generation"),
        ("WhisperForConditionalGeneration", "automatic-speech-recognition"),
        ("Wav2Vec2ForCTC", "automatic-speech-recognition"),
        ("Wav2Vec2ForSequenceClassification", "audio-classification"),
        ("DeiTForImageClassificationWithTeacher", "image-classification"),
        ("DetrForObjectDetection", "object-detection"),
        ("TapasForQuestionAnswering", "table-question-answering"),
        ("LlamaForCausalLM", "text-generation"),
        ("OwnForSequenceClassification", "text-classification"),
        ("Gemma3ForConditionalGeneration", None),
        ("BertForMultipleChoice", None),
    ],
)
def test_the_task_follows_from_the_architecture(tmp_path, architecture, task):
    if task:
        assert infer_task(tmp_path, [architecture]) == task
    else:
        with pytest.raises(ModelError, match="Set HF_TASK"):
            infer_task(tmp_path, [architecture])
