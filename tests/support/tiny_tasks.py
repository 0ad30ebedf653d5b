"""A tiny seeded model with a real tokenizer for each text task, and a way to call its backend."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers
from support import pretrained as hub
from support.defaults import JSON, executor_for, request
from support.server import Answer

POSITIONS = 64
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.3,
    "max_position_embeddings": POSITIONS,
}
_NLI = {"id2label": dict(enumerate(["neutral", "contradiction", "entailment"]))}
_NLI["label2id"] = {label: id for id, label in _NLI["id2label"].items()}
_GPT = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": POSITIONS, "initializer_range": 0.3}
_T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
# Each task's class of model, its config, and the model whose tokenizer it uses.
MODELS = {
    "text-classification": ("BertForSequenceClassification", _BERT | _NLI, hub.MASKED),
    "zero-shot-classification": ("BertForSequenceClassification", _BERT | _NLI, hub.MASKED),
    "token-classification": ("BertForTokenClassification", _BERT | {"id2label": TAGS}, hub.MASKED),
    "fill-mask": ("BertForMaskedLM", _BERT, hub.MASKED),
    "feature-extraction": ("BertModel", _BERT, hub.MASKED),
    "question-answering": ("BertForQuestionAnswering", _BERT, hub.MASKED),
    "text-generation": ("GPT2LMHeadModel", _GPT, hub.GPT),
    "summarization": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0}, hub.T5),
}


def save(task, folder, **changes):
    name, options, source = MODELS[task]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    kind(kind.config_class(**options | changes)).save_pretrained(folder)
    _tokenizer(source).save_pretrained(folder)
    (folder / "model-config.yaml").write_text(f"hfTask: {task}\n")
    return folder


@functools.cache
def _tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(hub.downloaded(source))


@functools.cache
def _folder(task):
    return tempfile.TemporaryDirectory()


@functools.cache
def saved(task):
    return save(task, Path(_folder(task).name))


class Served:
    """A folder's real backend and executor in this process, which is quicker than a server."""

    def __init__(self, task, folder=None, script=None, batch_size=1, **settings):
        folder = folder or saved(task)
        self.executor, _ = executor_for(script, folder, batch_size, hf_task=task, **settings)
        self.calls = []  # The shape of the ids in each call of the model.
        self.usage = None
        if (pipeline := getattr(self.executor.backend, "model", None)) is not None:
            self.pipeline = pipeline
            model = pipeline.model  # A packed call skips the hooks of the model itself.
            first = model.get_input_embeddings() if model.main_input_name == "input_ids" else model
            first.register_forward_pre_hook(self._note)

    def _note(self, module, args):
        self.calls.append(tuple(args[0].shape) if args else ())

    def invoke(self, body, content_type=JSON):
        if content_type == JSON:
            body = json.dumps(body)
        body = body.encode() if isinstance(body, str) else body
        self.calls.clear()
        ((sent, reply),) = self.executor.run([request(body, content_type)])
        content = reply.body if isinstance(reply.body, bytes) else b"".join(reply.body)
        self.usage = sent.usage
        return Answer(reply.status, reply.headers, content)

    def ask(self, inputs, **parameters):
        answer = self.invoke({"inputs": inputs, "parameters": parameters})
        assert answer.status == 200, answer.body
        return answer.json()

    def refusal(self, body, content_type=JSON):
        """Return the message of a 400 that has come before any call of the model."""
        answer = self.invoke(body, content_type)
        assert (answer.status, self.calls) == (400, []), answer.body
        return answer.message


served = functools.cache(Served)
