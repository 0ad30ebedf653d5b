"""Tiny Hugging Face models with seeded weights, and adapters for them that change their answers."""

import tempfile
from pathlib import Path

import peft
import torch
import transformers

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "a", "good", "bad", "day", "night", "is", "was", "it"]
TEXT = "it was a good day"
LABELS = {0: "sad", 1: "calm", 2: "glad"}


def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS) + "\n")
        return transformers.BertTokenizerFast.from_pretrained(folder)


def bert(kind=transformers.BertForSequenceClassification, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), intermediate_size=16, initializer_range=0.2, **sizes | options
    )
    return kind(config).eval()


def gpt():
    torch.manual_seed(0)
    tokens = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": None}
    config = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, initializer_range=0.2, **tokens
    )
    return transformers.GPT2LMHeadModel(config).eval()


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def lora(model, task="SEQ_CLS", config=None):
    """Give a model an adapter, a LoRA by default, with random weights as if it were trained."""
    config = config or peft.LoraConfig()
    config.task_type = task
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def scores(model, text=TEXT, words=None):
    """Return a classifier's probability for each label."""
    with torch.no_grad():
        logits = model(**(words or tokenizer())(text, return_tensors="pt")).logits
    return dict(zip(model.config.id2label.values(), logits[0].softmax(0).tolist(), strict=True))
