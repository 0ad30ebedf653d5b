"""Send mutated requests in every Hugging Face format to real servers of tiny models.

The formats are the toolkit's, OpenAI's for embeddings, chat and completions, TEI's, Cohere's and
LangChain's. Each request must get a well-formed reply, or a 4xx that names its cause. The same seed
gives the same requests. It needs the test dependencies, and no network.

Usage: python scripts/fuzz_requests.py [SECONDS_EACH] [SEED] [MODEL...]
"""

import base64
import contextlib
import copy
import csv
import http.client
import io
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import transformers
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import language_models as lm
from support import tiny_models
from support.models import write_files
from support.server import Server

JSON, JSON_LINES, CSV = "application/json", "application/jsonlines", "text/csv"
SLOW_SECONDS = 20
POSITIONS = 64
SETTINGS = {
    "SAGESERVE_ENGINE": "direct",
    "SAGEMAKER_TS_MIN_WORKERS": 1,
    "SAGESERVE_MAX_NEW_TOKENS": 40,
    "OMP_NUM_THREADS": 1,
}
# A refusal that only quotes one of these errors names no cause, unless it names a keyword.
NO_CAUSE = re.compile(
    r"refused the request: (Type|Key|Index|Attribute|Recursion|Overflow|Zero)(?!.*keyword)"
)


# The models.


def bert(head, **options):
    """Return what saves a BERT with this head."""
    kind = getattr(transformers, f"Bert{head}")
    options["max_position_embeddings"] = POSITIONS
    return lambda folder: tiny_models.save(tiny_models.bert(kind, **options), folder)


def save_embedder(folder):
    bert("Model")(folder)
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "pool"), ("Normalize", "norm"))
    ]
    write_files(folder, {"modules.json": json.dumps(modules), "pool/config.json": "{}"})


def save_t5(folder):
    words, sizes = lm.tokenizer(), {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(vocab_size=len(words), decoder_start_token_id=0, **sizes)
    lm.save(transformers.T5ForConditionalGeneration(config), folder, words)


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)


def picture(width, height):
    file = io.BytesIO()
    Image.linear_gradient("L").resize((width, height)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


# The values.

TEXTS = ["it was a good day", "a", "", " ", "Grüße 🌉\n", "a bad night. " * 40, "[SEP] a", lm.END]
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 63, 64, 10**4, 2**31, 2**64, 10**400),
    *(0.5, -0.0, 1e-30, 1e30, float("nan"), float("inf")),
    *("null", "{}", "{", "\0", "\ud800", "[MASK]", "<tool_call>", "\U000f0000", "x" * 20_000),
    *([], [[]], [None], [0], [[1]], [1, 0.5], ["a", 1], [["a", "b"]], [[["a", "b", "c"]]], [{}]),
    *({}, {"a": {}}, {"\ud800": 1}, {"type": []}, {"role": 1}, {"text": None}, {"inputs": []}),
    *("<nested lists>", "<nested objects>", *TEXTS),
]
FLAGS = [True, False]
TRUNCATIONS = [*FLAGS, "longest_first", "only_first", "only_second", "do_not_truncate"]
TOKENIZING = {
    "truncation": TRUNCATIONS,
    "max_length": [1, 2, 3, 8, POSITIONS, 1000],
    "padding": [*FLAGS, "max_length"],
    "pad_to_multiple_of": [1, 7, 1024],
    "padding_side": ["left"],
    "add_special_tokens": FLAGS,
    "split_special_tokens": FLAGS,
    "return_attention_mask": FLAGS,
    "return_token_type_ids": FLAGS,
}
CUTTING = {"truncate": FLAGS, "truncation": FLAGS, "truncation_direction": ["left", "right"]}
EMBEDDING = CUTTING | {
    "dimensions": [1, 16, 17],
    "truncate_dim": [1, 99],
    "normalize": FLAGS,
    "normalize_embeddings": FLAGS,
    "prompt": TEXTS,
    "prompt_name": ["query", "other"],
}
RANKING = CUTTING | {"top_n": [1, 99], "raw_scores": FLAGS, "model": ["m"]}
SAMPLING = {
    "temperature": [0, 1e-5, 0.7, 1000],
    "top_k": [0, 1, 5, 10**6],
    "top_p": [0, 0.5, 1],
    "min_p": [0, 1],
    "repetition_penalty": [0.001, 1.2, 1000],
    "seed": [0, -(2**63), 2**64 - 1],
    "stop": ["a", ["ü", lm.START], []],
    "stream": FLAGS,
}
OPENAI = SAMPLING | {
    "max_tokens": [1, 5, 40],
    "n": [1, 3],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "logit_bias": [{"2": 100}, {"2": -100, "0": 100}, {str(len(lm.tokenizer()) + 1): 100}],
    "stream_options": [{"include_usage": True}],
    "model": ["m"],
}
GENERATING = SAMPLING | {
    "max_new_tokens": [1, 5, 40],
    "max_length": [1, 2, 30],
    "min_new_tokens": [0, 99],
    "min_length": [0, 99],
    "max_time": [0, 9],
    "do_sample": FLAGS,
    "num_beams": [1, 3],
    "num_return_sequences": [1, 2],
    "early_stopping": [True, "never"],
    "length_penalty": [-8, 8],
    "exponential_decay_length_penalty": [[0, 2], [1, 0]],
    "typical_p": [1e-9, 1],
    "epsilon_cutoff": [0.9, 1],
    "eta_cutoff": [0.9, 1],
    "encoder_repetition_penalty": [0.001, 1000],
    "no_repeat_ngram_size": [1, 64],
    "encoder_no_repeat_ngram_size": [1, 64],
    "bad_words_ids": [[[2]], [[5, 6], [7]], [[id] for id in range(99)]],
    "sequence_bias": [[[[5], 1e9]], [[[2], -1e9], [[5, 5], 1]]],
    "suppress_tokens": [[], [2], list(range(len(lm.tokenizer())))],
    "begin_suppress_tokens": [[], [2]],
    "eos_token_id": [5, [2, 5]],
    "forced_eos_token_id": [2, [2, 5]],
    "forced_bos_token_id": [2, 5],
    "bos_token_id": [5],
    "pad_token_id": [2, 5],
    "decoder_start_token_id": [5],
    "renormalize_logits": FLAGS,
    "remove_invalid_values": FLAGS,
    "stop_strings": ["a", ["b", "🌉"]],
    "stop_sequence": ["a"],
    "truncation": TRUNCATIONS,
    "return_text": FLAGS,
    "return_tensors": FLAGS,
    "clean_up_tokenization_spaces": FLAGS,
    "generate_kwargs": [{"num_beams": 2}, {"max_length": 20}],
}
CONTINUING = GENERATING | {
    "details": FLAGS,
    "return_full_text": FLAGS,
    "prefix": TEXTS,
    "handle_long_generation": ["hole"],
    "add_special_tokens": FLAGS,
    "continue_final_message": FLAGS,
    "guidance_scale": [-100, 0, 1, 2],
    "skip_special_tokens": FLAGS,
    "tokenizer_encode_kwargs": [{"enable_thinking": False}],
    "tools": [[lm.WEATHER], []],
    "documents": [[{"text": "a"}]],
}
LEAF_SCHEMAS = [
    *({"type": kind} for kind in ("null", "boolean", "integer", "number", "string", "object")),
    {},
    {"enum": ["a", 1, None, {"b": []}]},
    {"const": "é"},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 9, "multipleOf": 2},
    {"type": "string", "pattern": "^(a+)+b$", "minLength": 1, "maxLength": 3},
    {"type": "string", "format": "date"},
    {"$ref": "#"},
]


def schema(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAF_SCHEMAS)
    first, second = schema(rng, depth - 1), schema(rng, depth - 1)
    closed = {"additionalProperties": rng.choice([False, second])}
    return rng.choice(
        [
            {"type": "object", "properties": {"a": first, "ü": second}, "required": ["a"]} | closed,
            {"type": "array", "items": first, "minItems": rng.randrange(3), "maxItems": 2},
            {rng.choice(["anyOf", "oneOf", "allOf"]): [first, second]},
            {"$defs": {"a": first}, "$ref": "#/$defs/a"},
        ]
    )


def messages(rng, arguments):
    call = lm.calling("Bonn")
    call["tool_calls"][0]["function"]["arguments"] = arguments
    text = rng.choice(TEXTS)
    history = [
        {"role": rng.choice(["system", "developer"]), "content": text},
        lm.user([{"type": "text", "text": text}]),
        {"role": "assistant", "content": text, "name": "a"},
        call,
        {"role": "tool", "content": text, "tool_call_id": "abcdefghi"},
    ]
    last = [lm.user(rng.choice([lm.GREETING, lm.QUESTION, lm.TWO_QUESTIONS, text]))]
    return rng.sample(history, rng.randrange(3)) + last if rng.random() < 0.9 else history[:3]


# The formats. Each makes a request that is nearly always valid, and names its route.


def some(rng, options):
    names = rng.sample(sorted(options), min(rng.randrange(5), len(options)))
    return {name: rng.choice(options[name]) for name in names}


def one_or_several(rng, values):
    return rng.choice(values) if rng.random() < 0.6 else rng.choices(values, k=rng.randint(1, 3))


def toolkit(inputs, options, required=None):
    def make(rng):
        given = one_or_several(rng, inputs(rng) if callable(inputs) else inputs)
        parameters = (required or {}) | some(rng, options)
        body = {"parameters": parameters} if rng.random() < 0.8 else parameters
        return "/invocations", {"inputs": given} | body

    return make


def chat(rng):
    function = {"name": "f", "parameters": {"properties": {"a": schema(rng)}}}
    tools = [lm.WEATHER, {"type": "function", "function": function | some(rng, {"strict": FLAGS})}]
    choices = ["auto", "none", "required", {"type": "function", "function": {"name": "f"}}]
    with_schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema(rng)}}
    extras = [
        {"tools": tools} | some(rng, {"tool_choice": choices, "parallel_tool_calls": FLAGS}),
        {"response_format": rng.choice([with_schema, with_schema, {"type": "json_object"}])},
        {"logprobs": True} | some(rng, {"top_logprobs": [0, 20]}),
    ]
    body = {"messages": messages(rng, '{"city": "Bonn"}')} | some(rng, OPENAI)
    for extra in rng.sample(extras, rng.randrange(4)):
        body |= extra
    return "/v1/chat/completions", body


def completions(rng):
    options = some(rng, OPENAI | {"echo": FLAGS, "logprobs": [0, 20]})
    return "/v1/completions", {"prompt": one_or_several(rng, [*TEXTS, [5, 200]])} | options


def embeddings(rng):
    options = some(rng, EMBEDDING | {"encoding_format": ["float", "base64"], "model": ["m"]})
    return "/v1/embeddings", {"input": one_or_several(rng, [*TEXTS, [2, 5, 3]])} | options


def rerank(rng):
    query, texts = rng.choice(TEXTS), rng.choices(TEXTS, k=rng.randint(1, 4))
    documents = [rng.choice([text, {"text": text}]) for text in texts]
    bodies = [
        {"query": query, "texts": texts} | some(rng, RANKING | {"return_text": FLAGS}),
        {"query": query, "documents": documents} | some(rng, RANKING | {"return_documents": FLAGS}),
        {"text_pairs": [[query, text] for text in texts]} | some(rng, CUTTING),
    ]
    return "/v1/rerank", rng.choice(bodies)


SCORING = {"top_k": [0, 1, 99, None], "function_to_apply": ["softmax", "sigmoid", "none"]}
classify = toolkit(
    [*TEXTS, *({"text": "a", "text_pair": text} for text in TEXTS), [["a", "day"]]],
    SCORING | TOKENIZING | {"return_all_scores": FLAGS, "text_pair": ["a", ["a"]]},
)
zero_shot = toolkit(
    TEXTS,
    {"hypothesis_template": ["{}", "{0} {0}"], "multi_label": FLAGS, "truncation": TRUNCATIONS},
    {"candidate_labels": ["good", "bad day", 3]},
)
tag = toolkit(
    [*TEXTS, ["a", "day"], ["", " "]],
    {
        "aggregation_strategy": ["none", "simple", "first", "average", "max"],
        "grouped_entities": FLAGS,
        "ignore_labels": [[], ["LABEL_0"]],
        "stride": [0, 8, 48],
        "is_split_into_words": FLAGS,
        "delimiter": ["", "-"],
    },
)
fill_mask = toolkit(
    ["it was a [MASK]", "[MASK] [MASK]", "[MASK]" + " a" * 99],
    {"top_k": [1, 13], "targets": ["day", ["a", "x y", ""]], "truncation": TRUNCATIONS}
    | {"tokenizer_kwargs": [{name: values[-1]} for name, values in TOKENIZING.items()]},
)
answer = toolkit(
    [{"question": question, "context": context} for question in TEXTS[:2] for context in TEXTS],
    {"top_k": [1, 1000], "max_answer_len": [1, 999], "max_seq_len": [1, 8, 20, 999]}
    | {"doc_stride": [0, 3, 99], "handle_impossible_answer": FLAGS, "align_to_words": FLAGS},
)
generate = toolkit(lambda rng: [*TEXTS, *[messages(rng, {"city": "Bonn"})] * 4], CONTINUING)
label_image = toolkit([picture(8, 6), picture(1, 99)], SCORING)
LANGUAGE = [chat, chat, completions, generate]
NLI = {"label2id": {"contradiction": 0, "entailment": 1}}
CLASSIFIER = "ForSequenceClassification"

# Each model's task, what saves it, and its formats. Mamba cannot share its steps.
MODELS = {
    "llama": ("text-generation", lambda to: lm.save(lm.trained(), to), LANGUAGE),
    "mamba": ("text-generation", lambda to: lm.save(lm.model("mamba"), to), LANGUAGE),
    "t5": ("summarization", save_t5, [toolkit(TEXTS, GENERATING)]),
    "embedder": ("sentence-similarity", save_embedder, [embeddings, toolkit(TEXTS, EMBEDDING)]),
    "reranker": ("text-ranking", bert(CLASSIFIER, num_labels=1), [rerank, classify]),
    "zero-shot": ("zero-shot-classification", bert(CLASSIFIER, **NLI), [zero_shot]),
    "tagger": ("token-classification", bert("ForTokenClassification"), [tag]),
    "fill-mask": ("fill-mask", bert("ForMaskedLM"), [fill_mask]),
    "answerer": ("question-answering", bert("ForQuestionAnswering"), [answer]),
    "features": ("feature-extraction", bert("Model"), [toolkit(TEXTS, TOKENIZING)]),
    "images": ("image-classification", save_resnet, [label_image]),
}


# The mutations.


def places_in(value):
    """Yield each container in a JSON value with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 4)):
            yield value, key
            yield from places_in(value[key])


def mutate(rng, body):
    """Replace, remove, wrap or move one value. A value may come from another format's request."""
    if not (places := list(places_in(body))):
        return
    holder, key = rng.choice(places)
    donor, donor_key = rng.choice(list(places_in(rng.choice(ALL_FORMATS)(rng)[1])))
    kind = rng.random()
    if kind < 0.6:
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif kind < 0.7:
        del holder[key]
    elif kind < 0.8:
        holder[key] = rng.choice([[holder[key]], {"inputs": holder[key]}])
    else:
        is_new_key = isinstance(holder, dict) and isinstance(donor, dict)
        holder[donor_key if is_new_key else key] = copy.deepcopy(donor[donor_key])


ALL_FORMATS = [each for _, _, formats in MODELS.values() for each in formats]


def as_json(rng, body):
    """Write JSON, with a nesting near to Python's limit of recursion in place of its stand-ins."""
    depth = rng.choice([60, 400, 900, 960, 5000])
    text = json.dumps(body).replace('"<nested lists>"', "[" * depth + "]" * depth)
    return text.replace('"<nested objects>"', '{"a":' * depth + "1" + "}" * depth)


def as_csv(body):
    row = body | body.pop("parameters") if isinstance(body.get("parameters"), dict) else body
    file = io.StringIO()
    cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
    csv.writer(file).writerows([row, cells])
    return file.getvalue().encode(errors="replace")


def make_request(rng, formats):
    """Return a path, a body, its Content-Type and an Accept."""
    path, body = rng.choice(formats if rng.random() < 0.95 else ALL_FORMATS)(rng)
    body = copy.deepcopy(body)
    for _ in range(rng.choice([0, 0, 1, 1, 1, 2])):
        mutate(rng, body)
    data, kind = as_json(rng, body).encode(), rng.random()
    if kind < 0.05:
        lines = [data, as_json(rng, rng.choice(formats)(rng)[1]).encode()]
        return "/invocations", b"\n".join(lines), JSON_LINES, JSON_LINES
    if kind < 0.1:
        return "/invocations", as_csv(body), CSV, JSON
    if kind < 0.13:
        at = rng.randrange(len(data))
        data = data[:at] + rng.choice([b"", b'"', b"\xff", b"]", b","]) + data[at + 1 :]
    others = [JSON_LINES, CSV, "application/x-npy", "text/event-stream", "text/plain"]
    accept = JSON if rng.random() < 0.85 else rng.choice(others)
    return rng.choice([path, "/invocations"]), data, JSON, accept


# The checks.


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is no JSON")

    return json.loads(text, parse_constant=refuse)


def check_choices(request, reply):
    """Check a whole reply in OpenAI's formats for chat and completions."""
    choices, usage = reply["choices"], reply["usage"]
    assert [each["index"] for each in choices] == list(range(len(choices))), "wrong indexes"
    assert choices and len(choices) % (request.get("n") or 1) == 0, "wrong number of choices"
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"], "usage"
    wants_json = (request.get("response_format") or {}).get("type", "text") != "text"
    needs_call = request.get("tool_choice") not in (None, "auto", "none")
    for choice in choices:
        assert choice["finish_reason"] in ("stop", "length", "tool_calls"), "no finish_reason"
        message = choice.get("message", {})
        for call in message.get("tool_calls", ()):
            assert isinstance(strict_json(call["function"]["arguments"]), dict), "bad arguments"
        if message and choice["finish_reason"] == "stop" and not request.get("stop"):
            assert not needs_call, "a required call is missing"
            if wants_json:
                strict_json(message["content"])


def check(data, reply):
    """Raise for a reply that is neither well formed nor a refusal with a cause."""
    kind = reply.headers["content-type"].partition(";")[0]
    # A chat under `inputs` is repeated in its reply, with any NaN that its caller has put in.
    parse = json.loads if b'"role"' in data and re.search(b"NaN|Infinity", data) else strict_json
    if reply.status != 200:
        error = strict_json(reply.body)
        message = error["error"]["message"] if "error" in error else error["message"]
        assert 400 <= reply.status < 500, f"{reply.status}: {message}"
        assert message.strip() and not NO_CAUSE.search(message), message
    elif kind == JSON:
        if isinstance(result := parse(reply.body), dict) and "choices" in result:
            check_choices(json.loads(data), result)
    elif kind in (JSON_LINES, "text/event-stream"):
        lines = [line.removeprefix(b"data: ") for line in reply.body.split(b"\n") if line]
        events = [parse(line) for line in lines if line != b"[DONE]"]
        if kind != JSON_LINES and "choices" in events[0]:
            assert lines[-1] == b"[DONE]", "a stream without its end"


def send(server, path, data, content_type, accept):
    """Send a request, check its reply, and return its status."""
    began, logged = time.monotonic(), len(server.log)
    try:
        reply = server.invoke(data, content_type, accept, path=path)
    except http.client.IncompleteRead:  # A stream that is refused after its start is broken off.
        assert re.search(r"failed with 4\d\d", server.log[logged:]), "a stream broke off"
        return 400
    if reply.status == 500:
        raise AssertionError(f"500: {server.cause_of(reply)}")
    check(data, reply)
    assert time.monotonic() - began < SLOW_SECONDS, "too slow"
    return reply.status


def fuzz(name, seconds, seed):
    """Fuzz one model, and return the shortest request for each of its problems."""
    task, save, formats = MODELS[name]
    rng, statuses, finds = random.Random(f"{name} {seed}"), Counter(), {}
    with tempfile.TemporaryDirectory() as base, contextlib.redirect_stdout(io.StringIO()):
        transformers.set_seed(0)
        save(Path(base, "model"))
        with Server(base, HF_TASK=task, **SETTINGS) as server:
            workers = server.ready().workers()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                request = make_request(rng, formats)
                try:
                    statuses[send(server, *request)] += 1
                except Exception as error:
                    problem = re.sub(r"\d+", "N", f"{type(error).__name__}: {error!s:.160}")
                    finds[problem] = min(
                        request, finds.get(problem, request), key=lambda x: len(x[1])
                    )
            if server.workers() != workers:
                finds["A worker has died."] = ()
    print(f"{name}: {dict(sorted(statuses.items()))}, {len(finds)} problems", flush=True)
    return finds


def shown(request):
    """Write a request with its long repetitions shortened."""
    return re.sub(r"(.{1,13}?)\1{9,}", r"\1\1...", repr(request))[:1500]


def main(seconds="20", seed="0", *names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    problems = 0
    for name in names or MODELS:
        for problem, request in fuzz(name, int(seconds), int(seed)).items():
            print(f"  {problem}\n    {shown(request)}", flush=True)
            problems += 1
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
