"""Our question answering, against transformers 4 and against the tokenizer's own windows."""

import tracemalloc
from itertools import islice

import pytest
import torch
import transformers
from support import pretrained as hub
from support.pretrained import CONTEXT, TEXTS, assert_same, reference

from sageserve.backends.huggingface.pipelines import question_answering
from sageserve.backends.huggingface.pipelines.question_answering import QuestionAnswering
from sageserve.errors import ModelError

version_4 = pytest.mark.skipif(not hub.IS_VERSION_4, reason="Only transformers 4 has the original.")
QUESTION = "Where does the Rhine flow?"
LONG = f"{CONTEXT}\n\n  {' '.join(TEXTS)} 莱茵河流经科隆。 [SEP] </s> unbelievably " * 4


def tiny(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        **sizes, vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5
    )
    model = transformers.BertForQuestionAnswering(config).eval()
    return QuestionAnswering(model=model, tokenizer=tokenizer, task="question-answering", device=-1)


def tokenizer_of(name, **options):
    return transformers.AutoTokenizer.from_pretrained(hub.downloaded(name), **options)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(question_answering, "_PIECE_CHARS", 53)
    monkeypatch.setattr(question_answering, "_MARGIN_CHARS", 30)


@version_4
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"top_k": 3, "max_question_len": 2, "padding": "max_length", "max_seq_len": 128},
        {"top_k": 4, "handle_impossible_answer": True, "max_answer_len": 2},
        {"topk": 2, "align_to_words": False},
        {"top_k": 2, "max_seq_len": 32, "doc_stride": 8},
    ],
)
def test_the_answers_are_those_of_transformers_4(small_pieces, parameters):
    original = reference("question-answering", hub.ANSWERS)
    ours = QuestionAnswering(
        model=original.model, tokenizer=original.tokenizer, task=original.task, device="cpu"
    )
    asked = [
        {"question": QUESTION, "context": CONTEXT},
        {"question": "Who wrote quickly?", "context": " ".join(TEXTS)},
    ]
    for inputs in (asked[0], asked[:1], asked):
        assert_same(ours(inputs, batch_size=3, **parameters), original(inputs, **parameters))


@pytest.mark.parametrize("name", [hub.ANSWERS, hub.GPT, hub.T5])
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_windows_are_the_tokenizers_own(small_pieces, name, side):
    tokenizer = tokenizer_of(name, padding_side=side)
    example = {"question": QUESTION, "context": LONG}
    windows = list(tiny(tokenizer).preprocess(example, doc_stride=7, max_seq_len=48))

    index = int(side == "right")
    pair, cut = ((QUESTION, LONG), "only_second") if index else ((LONG, QUESTION), "only_first")
    whole = tokenizer(
        *pair, truncation=cut, max_length=48, stride=7, return_overflowing_tokens=True
    )
    for column in tokenizer.model_input_names:
        assert [window.inputs[column].tolist() for window in windows] == whole[column]
    for window, encoding in zip(windows, whole.encodings, strict=True):
        places = [at for at, part in enumerate(encoding.sequence_ids) if part == index]
        for token, place in enumerate(places):
            word = encoding.word_to_chars(encoding.word_ids[place], index)
            assert window.characters(token, token, whole_words=False) == encoding.offsets[place]
            assert window.characters(token, token, whole_words=True) == word


def test_a_huge_context_is_read_only_as_far_as_its_windows_are():
    pipeline = tiny(tokenizer_of(hub.ANSWERS))
    huge = CONTEXT * 300_000
    tracemalloc.start()
    windows = list(islice(pipeline.preprocess({"question": QUESTION, "context": huge}), 3))
    with pytest.raises(ValueError, match="leaves no room"):
        pipeline(question=huge, context=CONTEXT)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [len(window.inputs["input_ids"]) for window in windows] == [384] * 3
    assert peak < len(huge) / 4


def test_forgetting_weak_candidates_leaves_the_best(monkeypatch):
    pipeline = tiny(tokenizer_of(hub.ANSWERS))
    context = " ".join(map(str, range(600)))
    wanted = pipeline(QUESTION, context, doc_stride=0, max_seq_len=64)
    monkeypatch.setattr(question_answering, "_KEPT_ANSWERS", 20)
    assert pipeline(QUESTION, context, doc_stride=0, max_seq_len=64) == wanted


def test_the_ways_in_which_scripts_call_it():
    pipeline = tiny(tokenizer_of(hub.ANSWERS))
    one = pipeline({"question": QUESTION, "context": CONTEXT})
    assert one["answer"] == CONTEXT[one["start"] : one["end"]]
    assert pipeline(QUESTION, CONTEXT) == pipeline(question=QUESTION, context=CONTEXT) == one
    assert pipeline(question=[QUESTION] * 2, context=CONTEXT) == [one, one]


def test_a_slow_tokenizer_needs_transformers_4():
    slow = transformers.ByT5Tokenizer()
    if hub.IS_VERSION_4:
        assert type(tiny(slow)) is transformers.QuestionAnsweringPipeline
    else:
        with pytest.raises(ModelError, match=r"ByT5Tokenizer.*transformers<5"):
            tiny(slow)
