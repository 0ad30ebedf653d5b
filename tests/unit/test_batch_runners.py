"""For any mix of requests, each caller gets what it would have got alone."""

import collections
import io
import json
import random
import types

import numpy as np
import pytest
import torch
from ts.context import Context

from sageserve.handler import batching
from sageserve.handler.context import Headers, Request
from sageserve.handler.options import Options
from sageserve.handler.pipeline import Pipeline

Pair = collections.namedtuple("Pair", "low high")


def runner(mode="concat", **hooks):
    script = types.ModuleType("script")
    vars(script).update({"model_fn": lambda model_dir: double, **hooks})
    pipeline = Pipeline(script, Context("m", "/", None, 8, None, "0"), Options())
    pipeline.load()
    return batching.choose(pipeline, mode, 8)


def answers(run, bodies):
    """Each body is JSON-able, or a tuple of bytes, content type and accept."""
    bodies = [
        b if type(b) is tuple else (json.dumps(b).encode(), "application/json", None)
        for b in bodies
    ]
    requests = [Request("id", Headers(), *body) for body in bodies]
    replies = dict(run(iter(requests)))
    assert len(replies) == len(requests)
    return [(replies[r].status, dict(replies[r].headers), bytes(replies[r].body)) for r in requests]


def double(data):
    if (data == 13).any():
        raise ValueError("unlucky")
    return data * 2


def in_place(data, model):
    data += 1
    return model(data)


def random_request(chance):
    shape = chance.choice([(), (3,), (0, 2), (1, 2), (1, 2), (2, 2), (3, 2), (2, 3), (2, 2, 2)])
    values = np.array([chance.randrange(40) for _ in range(int(np.prod(shape)))]).reshape(shape)
    file = io.BytesIO()
    np.save(file, values.astype(chance.choice(["f4", "f8", "i8", "u1"])))
    body = chance.choice(
        [(file.getvalue(), "application/x-npy")] * 4
        + [(json.dumps(values.tolist()).encode(), "application/json")] * 4
        + [(b"1,2\n3,4", "text/csv"), (b"[1,", "application/json"), (b"", "a/b")]
    )
    return *body, chance.choice([None, None, "text/csv", "application/x-npy", "a/b"])


SCRIPTS = {
    "defaults": {},
    "edits in place": {"predict_fn": in_place},
    "arrays": {"predict_fn": lambda data, model: model(data.numpy())},
    "lists": {"predict_fn": lambda data, model: model(data).tolist()},
    "containers": {"predict_fn": lambda x, model: {"a": Pair(x, model(x)), "b": [x, x], "c": None}},
    "no rows": {"predict_fn": lambda data, model: model(data).sum()},
    "a list each": {"batch_predict_fn": lambda xs, model: [in_place(x, model) for x in xs]},
}


@pytest.mark.parametrize("mode", ["loop", "concat"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_caller_gets_what_it_would_have_got_alone(script, mode):
    chance, alone = random.Random(1), runner("loop", **SCRIPTS[script])[1]
    statuses = set()
    for _ in range(60):
        run = runner(mode, **SCRIPTS[script])[1]
        bodies = [random_request(chance) for _ in range(chance.randrange(1, 9))]
        together = answers(run, bodies)
        assert together == [answers(alone, [body])[0] for body in bodies]
        statuses |= {status for status, *_ in together}
    assert statuses >= {200, 400, 406, 415, 500}


def random_table(chance):
    """Most are alike, so that many a batch is decoded in one piece."""
    numbers = [0, 1, 2, 0.1, -2.5, 2**24 + 1, True]
    table = [chance.choices(numbers, k=2) for _ in range(chance.choice([1, 1, 2, 3]))]
    odd = [[[13, 1]], [[1, 2], [3]], [[1, 2, 3]], [[1, None]], [[1, "2"]], [[]], [], [1, 2], 7]
    odd += [[[True, False]], [[2**70, 1]], [[1e300, 1]], [[float("nan"), 1]], [[[1, 2]]], [[1], 2]]
    text = chance.choice([json.dumps(each) for each in odd] + ["[[1,2]],[[3,4]]", "[[1,2]", ""])
    text = text if chance.random() < 0.15 else json.dumps(table)
    return text.encode(), "application/json", "text/csv" if chance.random() < 0.03 else None


def embedding(model_dir):
    return torch.nn.Embedding.from_pretrained(torch.arange(6.0).reshape(3, 2))


TABLE_SCRIPTS = {
    **SCRIPTS,
    "ids": {"model_fn": embedding},
    "labels": {"predict_fn": lambda data, model: model(data).argmax(-1)},
    "not a number": {"predict_fn": lambda data, model: data / data},
    "half precision": {"predict_fn": lambda data, model: data.bfloat16()},
    "with gradients": {"predict_fn": lambda data, model: data.requires_grad_() * 2},
}


@pytest.mark.parametrize("script", TABLE_SCRIPTS)
def test_tables_in_json_get_together_what_each_would_have_got_alone(script):
    chance, alone = random.Random(2), runner("loop", **TABLE_SCRIPTS[script])[1]
    for _ in range(100):
        run = runner(**TABLE_SCRIPTS[script])[1]
        bodies = [random_table(chance) for _ in range(chance.randrange(2, 6))]
        assert answers(run, bodies) == [answers(alone, [body])[0] for body in bodies]


def test_only_the_last_reply_of_a_batch_is_followed_by_none():
    requests = [Request("id", Headers(), b"[[1, 2]]", "application/json", None) for _ in range(3)]
    assert [request.is_followed for request, _ in runner()[1](requests)] == [True, True, False]


def recording(calls, predict=lambda data: data):
    return lambda data, model: (calls.append(tuple(data.shape)), predict(data))[1]


def test_only_matching_inputs_of_two_dimensions_are_joined(caplog):
    calls = []
    run = runner(predict_fn=recording(calls))[1]
    answers(run, [[[1, 2]], [[1, 2, 3]], [1, 2], [[3, 4], [5, 6]], [3, 4]])
    assert sorted(calls) == [(1, 3), (2,), (2,), (3, 2)]
    assert caplog.text.count("fewer than two dimensions") == 1


def test_an_output_without_rows_is_never_split_later_by_chance(caplog):
    run = runner(predict_fn=lambda data, model: data.sum(0))[1]
    assert [body for *_, body in answers(run, [[[1, 2]]] * 3)] == [b"[1.0,2.0]"] * 3
    assert [body for *_, body in answers(run, [[[1, 2]]] * 2)] == [b"[1.0,2.0]"] * 2
    assert caplog.text.count("one row for each input row") == 1


def test_a_list_of_columns_is_not_taken_for_rows():
    run = runner(predict_fn=lambda data, model: data.T.tolist())[1]
    replies = [json.loads(body) for *_, body in answers(run, [[[1, 2]], [[3, 4]]])]
    assert replies == [[[1], [2]], [[3], [4]]]


def test_a_squeezed_lone_row_ends_the_joining():
    run = runner(predict_fn=lambda data, model: data.squeeze())[1]
    assert answers(run, [[[1, 2]]]) * 2 == answers(run, [[[1, 2]]] * 2)


def test_a_deeply_nested_input_harms_no_other():
    run = runner(input_fn=lambda body, kind: json.loads(body), predict_fn=lambda data, model: 1)[1]
    deep = (b'{"a":' * 600 + b"1" + b"}" * 600, "application/json", None)
    assert [status for status, *_ in answers(run, [deep, [1]])] == [200, 200]


def test_a_call_that_runs_out_of_memory_is_halved():
    calls = []
    predict = recording(calls, lambda data: data if len(data) <= 2 else torch.empty(2**50))
    replies = answers(runner(predict_fn=predict)[1], [[[n]] for n in range(8)])
    assert [json.loads(body) for *_, body in replies] == [[[n]] for n in range(8)]
    assert [rows for rows, _ in calls] == [8, 4, 2, 2, 4, 2, 2]


@pytest.mark.parametrize(
    "hook",
    [
        {"predict_fn": lambda data, model: data},
        {"predict_fn": torch.inference_mode()(lambda data, model: data * 2)},
        {"batch_predict_fn": lambda inputs, model: torch.cat(inputs).split(1)},
    ],
)
def test_a_saved_tensor_holds_no_other_callers_rows(hook):
    run = runner(output_fn=lambda prediction, accept: prediction, **hook)[1]
    for *_, body in answers(run, [[[1, 2]], [[3, 4]]]):
        assert torch.load(io.BytesIO(body)).untyped_storage().nbytes() == 8


def test_hugging_face_containers_go_in_and_out():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    calls = []

    def predict_fn(data, model):
        calls.append(data.input_ids.tolist())
        return BaseModelOutput(
            last_hidden_state=data["input_ids"] + 1, hidden_states=(data.input_ids,)
        )

    run = runner(
        input_fn=lambda body, kind: BatchEncoding({"input_ids": torch.tensor(json.loads(body))}),
        predict_fn=predict_fn,
        output_fn=lambda out, accept: [out.last_hidden_state, out["hidden_states"][0], out[0]],
    )[1]
    replies = [json.loads(body) for *_, body in answers(run, [[[1]], [[5]]])]
    assert replies == [[[[2]], [[1]], [[2]]], [[[6]], [[5]], [[6]]]]
    assert calls == [[[1], [5]]]


@pytest.mark.parametrize(
    ("hooks", "reason"),
    [
        ({"predict_fn": lambda data, model, context: data}, "predict_fn takes the context"),
        ({"transform_fn": lambda model, body, kind, accept: body}, "transform_fn"),
    ],
)
def test_some_scripts_are_never_joined(hooks, reason):
    mode, _, (note,) = runner(**hooks)
    assert mode == "loop"
    assert reason in note


def test_the_wrong_number_of_predictions_is_an_error():
    ((status, _, body),) = answers(runner(batch_predict_fn=lambda inputs, model: [])[1], [[1]])
    assert status == 500
    assert b"returned 0 predictions for 1 inputs" in body
