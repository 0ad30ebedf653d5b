"""Tiny language models of several families, with a byte-level tokenizer and chat templates."""

import functools
import json

import tokenizers
import torch
import transformers

torch.set_num_threads(1)  # Tests run side by side, and spinning threads slow them severalfold.

START, END = "<|im_start|>", "<|im_end|>"
_CALL = '{"name": "{{ call.function.name }}", "%s": {{ call.function.arguments | tojson }}}'
# How each kind of template writes the calls of a message.
CALLS = {
    "tags": "{% for call in m.tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>\n"
    + _CALL % "arguments"
    + "\n</tool_call>{% endfor %}",
    "list": "[CALLS] [{% for call in m.tool_calls %}{{ '' if loop.first else ', ' }}"
    "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
    + _CALL % "arguments"
    + "{% endfor %}]",
    "bare": "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call only.') }}{% endif %}"
    "{% set call = m.tool_calls[0] %}" + _CALL % "parameters",
    "words": "{% for call in m.tool_calls %}Action: " + _CALL % "arguments" + ";{% endfor %}",
    "xml": "{% for call in m.tool_calls %}<function={{ call.function.name }}/>{% endfor %}",
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look up the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Bonn", "Köln"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
# What the trained model answers to each last message. It calls `weather` only if it has that tool.
GREETING, ANSWER = "Hi", "Grüße aus Köln 🌉. Good day. Bye."
QUESTION, RESULT, REPORT = "Weather?", "sunny", "It is sunny."
TWO_QUESTIONS = "Both?"

_CORPUS = "the river flows north and the bridge is new. user assistant system tool name arguments"
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_USUAL = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _USUAL,
    "qwen2": _USUAL,
    "qwen3": _USUAL | {"head_dim": 16},
    "mistral": _USUAL | {"sliding_window": 24},
    "gemma3_text": _USUAL
    | {"head_dim": 8, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _USUAL,
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "mixtral": _USUAL | {"num_local_experts": 4},
    "gemma2": _USUAL | {"head_dim": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def template(calls="tags"):
    """A chat template that lists the names of its tools, unless `calls` is None."""
    tools = (
        "{% if tools %}" + START + "system\n{% for tool in tools %}{{ tool.function.name }} "
        "{% endfor %}" + END + "{% endif %}"
    )
    return (
        (tools if calls else "")
        + "{% for m in messages %}" + START + "{{ m.role }}\n{{ m.content }}"
        + ("{% if m.tool_calls %}" + CALLS[calls] + "{% endif %}" if calls else "")
        + END + "{% endfor %}{% if add_generation_prompt %}" + START + "assistant\n{% endif %}"
    )  # fmt: skip


def tokenizer(calls="tags"):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|pad|>", START, END, "[CALLS]"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    backend.add_tokens(["<tool_call>", "</tool_call>"])  # As in Qwen, these are not special.
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=END,
        pad_token="<|pad|>",
        model_input_names=["input_ids", "attention_mask"],
    )
    made.chat_template = template(calls)
    return made


def model(family="llama", **changes):
    """A model with seeded weights, which are large enough for its answers to follow its input."""
    words = tokenizer()
    options = {
        "vocab_size": len(words) + 3,  # Real models have spare logits too.
        "bos_token_id": None,
        "eos_token_id": words.eos_token_id,
        "pad_token_id": words.pad_token_id,
        "max_position_embeddings": 2048,
        "initializer_range": 0.3,
        **FAMILIES[family],
        **changes,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    made = transformers.AutoModelForCausalLM.from_config(config).eval()
    for each in made.parameters():
        if each.ndim == 1:  # Biases begin as zeros, and norms as ones, which would hide their loss.
            each.data += 0.1 * torch.randn_like(each)
    return made


def save(made, folder, words=None):
    made.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def calling(*cities):
    """The assistant's message that asks for the weather in these cities."""
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    calls = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@functools.cache
def trained():
    """A chat model that has learnt a few dialogues by heart, in a few seconds."""
    words, made = tokenizer(), model(initializer_range=0.05, hidden_size=64)
    result = {"role": "tool", "content": RESULT}
    dialogues = [
        ([user(GREETING), {"role": "assistant", "content": ANSWER}], None),
        ([user(GREETING), {"role": "assistant", "content": ANSWER}], [WEATHER]),
        ([user(QUESTION), calling("Köln")], [WEATHER]),
        ([user(TWO_QUESTIONS), calling("Bonn", "Köln") | {"content": "Wait."}], [WEATHER]),
        (
            [user(QUESTION), calling("Köln"), result, {"role": "assistant", "content": REPORT}],
            [WEATHER],
        ),
    ]
    texts = [words.apply_chat_template(each, tools, tokenize=False) for each, tools in dialogues]
    batch = words(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.Adam(made.parameters(), 0.01)
    with torch.enable_grad():
        for _ in range(100):
            optimizer.zero_grad()
            made(**batch, labels=labels).loss.backward()
            optimizer.step()
    return made


def chat_ids(words, messages, **options):
    text = words.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )
    return words(text, add_special_tokens=False)["input_ids"]


def generate(made, ids, new_tokens, **options):
    """Return the new tokens of transformers' own greedy search."""
    row = torch.tensor([ids])
    options = {"do_sample": False, "max_new_tokens": new_tokens, **options}
    return made.generate(row, attention_mask=torch.ones_like(row), **options)[
        0, len(ids) :
    ].tolist()


def events(body):
    """Read a whole stream of server-sent events in OpenAI's format."""
    *chunks, last, rest = body.decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    assert all(chunk.startswith("data: ") for chunk in chunks)
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
