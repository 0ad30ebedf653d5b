"""Our pipelines, against the libraries whose answers they must give."""

import pytest
import torch
import transformers
from support import pretrained as hub
from support.defaults import backend_for
from support.pretrained import CONTEXT, TEXTS, assert_same, reference

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.encoding.proof import unpaddable_reason
from sageserve.backends.huggingface.loading.task_names import infer_task
from sageserve.backends.huggingface.pipelines.seq2seq import Seq2Seq
from sageserve.errors import ModelError

version_4 = pytest.mark.skipif(not hub.IS_VERSION_4, reason="Only transformers 4 has the original.")


def ours(kind, original):
    return kind(
        model=original.model, tokenizer=original.tokenizer, task=original.task, device="cpu"
    )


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


def test_a_published_sentence_model():
    library = pytest.importorskip("sentence_transformers")
    folder = hub.downloaded(hub.SENTENCES)
    inputs = [*TEXTS, " long " * 400]
    (got,) = backend_for(folder, HuggingFaceBackend).predict([{"inputs": inputs}])
    assert_same(got, library.SentenceTransformer(str(folder)).encode(inputs))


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
    assert (unpaddable_reason(pipeline) is None) is joins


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
        ("XLNetForQuestionAnsweringSimple", "question-answering"),
        ("ViltForQuestionAnswering", "visual-question-answering"),
        ("Swin2SRForImageSuperResolution", "image-to-image"),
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
