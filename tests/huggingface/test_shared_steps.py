"""Sequences in shared steps get the tokens of transformers' `generate`, in many families."""

import gc
import json
import platform
import random
import threading
import weakref
from functools import partial

import peft
import psutil
import pytest
import torch
import transformers
from support import language_models as lm
from support import tiny_models
from support.server import together, until

from sageserve.backends.executor import Executor
from sageserve.backends.huggingface import kernels
from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.generation import allocator, decoder
from sageserve.backends.interface import ModelSetup
from sageserve.backends.request import Headers, Request
from sageserve.config.settings import Settings

WORDS = lm.tokenizer()
CANNOT_SHARE = {
    "gemma2": "its attention takes softcap",
    "bloom": "",
    "mamba": "it has recurrent layers",
}


class Served:
    """A backend in this process, which several threads may call as a worker's slots do."""

    def __init__(self, folder, memory=2**33, **settings):
        setup = ModelSetup(folder, Settings(**settings), memory_per_copy=memory)
        self.backend = HuggingFaceBackend(setup, HuggingFaceBackend.load_model(setup))
        self.capabilities = self.backend.capabilities

    def reply(self, **body):
        request = Request("id", Headers(), json.dumps(body).encode(), "application/json", None)
        ((_, reply),) = Executor(self.backend).run([request])
        return reply.status, json.loads(reply.body)

    def ask(self, **body):
        status, answer = self.reply(**body)
        assert status == 200, answer
        return answer

    def tokens(self, text, **parameters):
        """Return the new tokens for a prompt, through the toolkit's format."""
        (result,) = self.ask(inputs=text, return_tensors=True, **{"do_sample": False} | parameters)
        return result["generated_token_ids"][len(WORDS(text)["input_ids"]) :]


def prompts(*lengths):
    chance = random.Random(0)
    return ["".join(chance.choices("abcxyz .", k=length)) for length in lengths]


def expected(model, text, new_tokens, **options):
    return lm.generate(model, WORDS(text)["input_ids"], new_tokens, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Served(lm.save(lm.model(), tmp_path_factory.mktemp("llama")))


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the chunks in each step."""
    seen, run = [], decoder.Decoder.run

    def recording(self, chunks, *rest):
        seen.append([len(chunk.tokens) for chunk in chunks])
        return run(self, chunks, *rest)

    monkeypatch.setattr(decoder.Decoder, "run", recording)
    return seen


@pytest.mark.parametrize("family", lm.FAMILIES)
def test_greedy_tokens_are_those_of_generate(family, tmp_path):
    """The long prompts are read in chunks, and they outgrow the sliding windows."""
    model = lm.model(family)
    served = Served(lm.save(model, tmp_path))
    assert served.capabilities.shares_steps == (family not in CANNOT_SHARE)
    if family in CANNOT_SHARE:
        assert f"no shared steps, because {CANNOT_SHARE[family]}" in served.capabilities.grouping
    is_fused = family in ("llama", "mistral", "qwen2", "qwen3") and platform.machine() == "x86_64"
    assert ("fused layers" in served.capabilities.grouping) == is_fused
    words = served.backend.model.tokenizer
    rows = [words(text)["input_ids"] for text in prompts(1, 330, 9, 40, 90)]
    wanted = [lm.generate(model, row, 12) for row in rows]
    reply = served.ask(prompt=rows, max_tokens=12, logprobs=0)
    assert reply["usage"]["completion_tokens"] == sum(map(len, wanted))
    for row, new, choice in zip(rows, wanted, reply["choices"], strict=True):
        ids, asked = torch.tensor([row]), {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, **asked
        )
        logits = torch.cat(output.logits)
        logprobs = logits.log_softmax(1)[range(len(new)), new][
            torch.tensor(new) != words.eos_token_id
        ]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("changes", "memory"),
    [({}, 0), ({"dtype": torch.bfloat16}, 2**33), ({"dtype": torch.float16}, 2**33)],
    ids=["no room for copies", "saved as bfloat16", "saved as float16"],
)
def test_each_kind_of_product_gives_those_tokens(changes, memory, tmp_path):
    model = lm.model("qwen2").to(**changes)
    served = Served(lm.save(model, tmp_path), memory, weight_dtype="float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).float()
    words = served.backend.model.tokenizer
    assert served.capabilities.shares_steps
    for text in prompts(5, 70):
        ids = words(text)["input_ids"]
        (result,) = served.ask(inputs=text, return_tensors=True, do_sample=False, max_new_tokens=9)
        assert result["generated_token_ids"] == ids + lm.generate(model, ids, 9)


@pytest.mark.parametrize("scale", [1, 1e-7, 1e6])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_product_rounds_a_weight(dtype, scale):
    torch.manual_seed(0)
    weight, rows = (torch.randn(64, 96) * scale).to(dtype).float(), torch.randn(1, 3, 96)
    exact = rows.double() @ weight.double().T
    error = kernels.fastest_linear([weight], None, may_copy=True)(rows) - exact
    assert error.abs().max() < 1e-6 * exact.abs().max()


def test_a_model_in_half_precision_shares_its_steps(tmp_path):
    served = Served(lm.save(lm.model(initializer_range=0.1), tmp_path), weight_dtype="bfloat16")
    assert served.capabilities.shares_steps
    assert served.ask(prompt="a", max_tokens=3)["usage"]["completion_tokens"] == 3


def test_positions_that_depend_on_a_neighbours_length_keep_generate(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    served = Served(lm.save(lm.model(rope_scaling=rope), tmp_path))
    assert "positions are scaled by the length" in served.capabilities.grouping


@pytest.mark.parametrize("kind", ["unmerged", "virtual tokens"])
def test_an_adapter_counts(kind, tmp_path):
    base = lm.save(lm.model(), tmp_path / "base")
    config = None if kind == "unmerged" else peft.PromptTuningConfig(num_virtual_tokens=3)
    model = tiny_models.lora(
        transformers.AutoModelForCausalLM.from_pretrained(base), "CAUSAL_LM", config
    )
    model.save_pretrained(tmp_path / "adapter")
    served = Served(tmp_path / "adapter", multi_model=True)
    assert served.capabilities.shares_steps == (kind == "unmerged")
    ids = WORDS("the river")["input_ids"]
    wanted = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist()
    assert wanted != lm.generate(lm.model(), ids, 8)
    assert served.tokens("the river", max_new_tokens=8, details=True) == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[id] for id in range(100, 130)]},
        {"bad_words_ids": [[id] for id in range(100, 200)]},
        {"sequence_bias": [[[50], 30.0]], "forced_eos_token_id": 7},
        {"eos_token_id": list(range(100, 160)), "min_new_tokens": 5},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 0.001},
        {"num_beams": 3},
        {"guidance_scale": 2.0},
    ],
    ids=str,
)
def test_the_toolkits_parameters_act_as_in_generate(llama, options):
    (text,) = prompts(20)
    assert llama.tokens(text, max_new_tokens=14, **options) == expected(
        lm.model(), text, 14, **options
    )


def test_sampling_follows_the_distribution_of_generate(llama):
    options = {"temperature": 1.5, "top_k": 12, "top_p": 0.8}
    ids = torch.tensor([WORDS("the")["input_ids"]])
    outputs = {"output_scores": True, "return_dict_in_generate": True}
    (scores,) = (
        lm.model().generate(ids, do_sample=True, max_new_tokens=1, **options, **outputs).scores
    )
    counts = torch.zeros(scores.shape[1])
    for seed in range(0, 1280, 64):
        body = {
            "return_tensors": True,
            "max_new_tokens": 1,
            "num_return_sequences": 64,
            "seed": seed,
        }
        for result in llama.ask(inputs="the", do_sample=True, **body, **options):
            counts[result["generated_token_ids"][-1]] += 1
    assert torch.equal(counts > 0, scores[0].isfinite())
    assert (counts / counts.sum() - scores[0].softmax(0)).abs().max() < 0.04


def test_each_caller_gets_what_it_gets_alone(llama, steps):
    bodies = [
        {"prompt": text, "seed": seed, "temperature": 0.5 + seed / 4, "max_tokens": 20 + seed}
        | [{}, {"top_k": 0}, {"frequency_penalty": 1.5, "n": 2}, {"top_p": 0.7}][seed % 4]
        for seed, text in enumerate(prompts(*range(3, 200, 25)))
    ]
    alone = [llama.ask(**body)["choices"] for body in bodies]
    assert max(map(len, steps)) <= 2
    shared = together(*(partial(llama.ask, **body) for body in bodies))
    assert [reply["choices"] for reply in shared] == alone
    assert max(map(len, steps)) > 4
    assert llama.ask(**bodies[0] | {"seed": 99})["choices"] != alone[0]


def test_a_long_prompt_is_read_in_chunks_beside_a_running_sequence(llama, steps):
    llama.ask(prompt=[[5], [6] * 1000], max_tokens=200, logit_bias={WORDS.eos_token_id: -100})
    beside = [step for step in steps if len(step) == 2 and max(step) > 1]
    assert len(beside) >= 11
    assert all(sorted(step)[0] == 1 and max(step) <= 64 for step in beside[1:])


def test_a_failure_in_a_step_is_only_that_of_its_own_request(llama, monkeypatch):
    texts, run = prompts(8, 9, 10), decoder.Decoder.run
    has_met = threading.Event()

    def failing(self, chunks, *rest):
        logits = run(self, [chunk._replace(cache=Copy(chunk.cache)) for chunk in chunks], *rest)
        if any(chunk.tokens == [7, 7, 7] for chunk in chunks):
            has_met.set()
            raise RuntimeError("A layer has failed.")
        for chunk in chunks:
            chunk.cache.extend(len(chunk.tokens))
        return logits

    class Copy:
        """It lets a step write into a cache, and keeps the step from counting that."""

        def __init__(self, real):
            self.block, self.length, self.extend = real.block, real.length, lambda _: None

    monkeypatch.setattr(decoder.Decoder, "run", failing)
    sound = [partial(llama.tokens, text, max_new_tokens=60, min_new_tokens=60) for text in texts]
    *answers, (status, _) = together(*sound, partial(llama.reply, prompt=[7, 7, 7]))
    assert has_met.is_set() and status == 500
    assert answers == [expected(lm.model(), text, 60, min_new_tokens=60) for text in texts]


def test_a_failed_request_keeps_no_cache_alive(llama, monkeypatch):
    blocks, run = [], decoder.Decoder.run

    def recording(self, chunks, *rest):
        blocks.extend(weakref.ref(chunk.cache.block) for chunk in chunks)
        return run(self, chunks, *rest)

    monkeypatch.setattr(decoder.Decoder, "run", recording)
    everything = list(range(lm.model().config.vocab_size))
    gc.disable()
    try:
        status, error = llama.reply(inputs=["a", {"inputs": "b", "suppress_tokens": everything}])
        assert status == 400 and "forbid every token" in error["message"]
        until(lambda: not any(block() is not None for block in blocks), 10, "the caches to go")
    finally:
        gc.enable()


def test_the_loop_outlives_a_panic(llama, monkeypatch):
    def panic(*_):
        raise BaseException("A library has panicked.")

    with monkeypatch.context() as patch:
        patch.setattr(decoder.Decoder, "run", panic)
        assert llama.reply(prompt="a")[0] == 500
    assert llama.ask(prompt="a")["choices"]


def test_sequences_wait_for_memory_and_give_way_to_older_ones(tmp_path, monkeypatch, steps):
    """There is room for three small caches, and for only one that has grown."""
    served = Served(lm.save(lm.model(), tmp_path))
    per_token = 2 * 2 * 2 * 8 * 4
    monkeypatch.setattr(allocator.CacheBudget, "room", lambda _, others: 420 * per_token - others)
    texts, length = prompts(4, 5, 6, 7), {"max_new_tokens": 220, "min_new_tokens": 220}
    steps.clear()
    results = served.ask(inputs=texts, return_tensors=True, do_sample=False, **length)
    for text, (result,) in zip(texts, results, strict=True):
        wanted = expected(lm.model(), text, 220, min_new_tokens=220)
        assert result["generated_token_ids"][-220:] == wanted
    assert max(map(len, steps)) == 3
    assert any(length > 20 for step in steps for length in step)  # One was read again.


def test_a_sequence_for_which_no_memory_comes_is_507(llama, monkeypatch):
    monkeypatch.setattr(allocator, "_MEMORY_WAIT_SECONDS", 0.2)
    with monkeypatch.context() as patch:
        patch.setattr(allocator.machine, "memory_limits", lambda: [(2**30, 2**20)])
        status, error = llama.reply(prompt="a")
    assert status == 507 and "there is memory for 0 MiB" in error["message"]
    assert llama.ask(prompt="a")["choices"]


def test_the_budget_follows_the_memory_for_a_copy_and_what_is_free(monkeypatch):
    free, size = [8 * 2**30], psutil.Process().memory_info().rss
    monkeypatch.setattr(allocator.machine, "memory_limits", lambda: [(2**40, free[0])])
    budget = allocator.CacheBudget(torch.device("cpu"), size + 1200 * 2**20, workers=2)
    assert [budget.room(others) / 2**20 for others in (0, 2**20)] == pytest.approx(
        [1000, 299], abs=20
    )
    free[0] = 600 * 2**20
    assert [budget.room(others) / 2**20 for others in (0, 2**20)] == [536, 88]
