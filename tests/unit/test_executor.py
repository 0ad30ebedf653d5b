"""For any mix of requests, each caller gets what it would have got alone."""

import collections
import io
import json
import random
import types

import numpy as np
import pytest
import torch
from support.defaults import executor_for

from sageserve.backends.request import Headers, Request
from sageserve.backends.snapshot import Snapshot

Pair = collections.namedtuple("Pair", "low high")


def load(mode="concat", toolkit=None, **hooks):
    script = types.ModuleType("script")
    vars(script).update({"model_fn": lambda model_dir: double, **hooks})
    return executor_for(script, batch_size=8, batch_mode=mode, toolkit=toolkit)


def runner(*arguments, **hooks):
    return load(*arguments, **hooks)[0].run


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
    chance, alone = random.Random(1), runner("loop", **SCRIPTS[script])
    statuses = set()
    for _ in range(60):
        run = runner(mode, **SCRIPTS[script])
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
    chance, alone = random.Random(2), runner("loop", **TABLE_SCRIPTS[script])
    for _ in range(100):
        run = runner(**TABLE_SCRIPTS[script])
        bodies = [random_table(chance) for _ in range(chance.randrange(2, 6))]
        assert answers(run, bodies) == [answers(alone, [body])[0] for body in bodies]


def test_only_the_last_reply_of_a_batch_is_followed_by_none():
    requests = [Request("id", Headers(), b"[[1, 2]]", "application/json", None) for _ in range(3)]
    run = runner()
    answers(run, [[[1, 2]]])
    assert [reply.is_followed for _, reply in run(requests)] == [True, True, False]


def recording(calls, predict=lambda data: data):
    return lambda data, model: (calls.append(tuple(data.shape)), predict(data))[1]


def test_only_matching_inputs_of_two_dimensions_are_joined(caplog):
    calls = []
    run = runner(predict_fn=recording(calls))
    answers(run, [[[1, 2]]])
    calls.clear()
    answers(run, [[[1, 2]], [[1, 2, 3]], [1, 2], [[3, 4], [5, 6]], [3, 4]])
    assert sorted(calls) == [(1, 3), (2,), (2,), (3, 2)]
    assert caplog.text.count("fewer than two dimensions") == 1


def test_an_output_without_rows_is_never_split_later_by_chance(caplog):
    run = runner(predict_fn=lambda data, model: data.sum(0))
    assert [body for *_, body in answers(run, [[[1, 2]]] * 3)] == [b"[1.0,2.0]"] * 3
    assert [body for *_, body in answers(run, [[[1, 2]]] * 2)] == [b"[1.0,2.0]"] * 2
    assert caplog.text.count("one row for each input row") == 1


def test_a_list_of_columns_is_not_taken_for_rows():
    run = runner(predict_fn=lambda data, model: data.T.tolist())
    replies = [json.loads(body) for *_, body in answers(run, [[[1, 2]], [[3, 4]]])]
    assert replies == [[[1], [2]], [[3], [4]]]


def test_a_squeezed_lone_row_ends_the_joining():
    run = runner(predict_fn=lambda data, model: data.squeeze())
    answers(run, [[[1, 2]] * 3])
    assert [body for *_, body in answers(run, [[[1, 2]]] * 2)] == [b"[1.0,2.0]"] * 2


def test_a_new_shape_costs_one_call_once_and_no_row_runs_twice():
    calls = []
    run = runner(predict_fn=recording(calls))
    for _ in range(2):
        answers(run, [[[1, 2]] * count for count in (2, 1, 3)])
    answers(run, [[[1, 2, 3]]] * 3)
    assert calls == [(1, 2), (5, 2), (6, 2), (1, 3), (2, 3)]


def test_lists_of_any_length_for_each_row_stay_joined():
    calls = []
    predict = recording(calls, lambda data: [["word"] * int(row) for row in data])
    run = runner(predict_fn=predict)
    for lengths in ([1], [2, 2], [3, 0, 1]):
        replies = answers(run, [[[n]] for n in lengths])
        assert [json.loads(body) for *_, body in replies] == [[["word"] * n] for n in lengths]
    assert calls[-1] == (3, 1)


# Each gives a caller values of its own rows only, but some not along the first axis.
LEAVES = [
    lambda x, k: x * 2,
    lambda x, k: x.flatten(1).sum(1),
    lambda x, k: torch.stack([x + layer for layer in range(k)]),
    lambda x, k: torch.stack([x + layer for layer in range(k)], 1),
    lambda x, k: torch.cat([x + layer for layer in range(k)]),
    lambda x, k: x.transpose(0, 1),
    lambda x, k: x.transpose(0, -1),
    lambda x, k: x.squeeze(),
    lambda x, k: x.flatten(),
    lambda x, k: torch.arange(k),
    lambda x, k: torch.diag(x.flatten(1).sum(1)),
    lambda x, k: torch.stack([torch.diag(x.flatten(1).sum(1))] * k, 1),
    lambda x, k: x.flatten(1).sum(1, keepdim=True).repeat(1, len(x) + 1),
]
CONTAINERS = [
    lambda a, b: a,
    lambda a, b: a.numpy(),
    lambda a, b: a.tolist() if a.ndim else a,
    lambda a, b: [{"values": row} for row in a.tolist()] if a.ndim else a,
    lambda a, b: list(a) if a.ndim else a,
    lambda a, b: [a, b],
    lambda a, b: (a, {"state": Pair(None, [b])}),
]


@pytest.mark.parametrize("hooks", [{}, {"output_fn": lambda prediction, accept: [prediction]}])
def test_no_axis_is_taken_for_the_rows_because_its_size_matches(hooks):
    chance = random.Random(3)
    for _ in range(400):
        leaves, size = chance.choices(LEAVES, k=2), chance.randint(1, 4)
        container = chance.choice(CONTAINERS)

        def predict_fn(data, model, case=(container, leaves, size)):
            return case[0](*[leaf(data, case[2]) for leaf in case[1]])

        run, alone = (runner(m, predict_fn=predict_fn, **hooks) for m in ("concat", "loop"))
        shapes = [chance.choices([1, 2, 3, 4], k=chance.choice([1, 1, 2])) for _ in range(2)]
        for _ in range(4):
            shape = chance.choice(shapes)
            counts = chance.choices([1, 1, 1, 2, 3], k=chance.randint(1, 4))
            bodies = [torch.rand(count, *shape).mul(99).round().tolist() for count in counts]
            assert answers(run, bodies) == [answers(alone, [body])[0] for body in bodies]


@pytest.mark.parametrize("returns", [torch.stack, tuple])
def test_arrays_from_batch_predict_fn_are_not_shared_out_by_chance(returns):
    def two_layers(inputs, model):
        return returns([torch.cat(inputs), -torch.cat(inputs)])

    run = runner(batch_predict_fn=two_layers)
    for _ in range(2):
        for status, _, body in answers(run, [[[1]], [[2]]]):
            assert (status, b"returned 2 predictions for 1 inputs" in body) == (500, True)

    sizes = []
    run = runner(batch_predict_fn=lambda xs, model: sizes.append(len(xs)) or returns(xs))
    for _ in range(2):
        assert [body for *_, body in answers(run, [[1], [2]])] == [b"[1.0]", b"[2.0]"]
    assert sizes == [2, 1, 1, 2]


def test_a_mapping_of_the_scripts_own_class_is_split():
    class Fields(collections.abc.MutableMapping):
        def __init__(self, **fields):
            self.fields = fields

        def __getitem__(self, key):
            return self.fields[key]

        def __setitem__(self, key, value):
            self.fields[key] = value

        def __delitem__(self, key):
            del self.fields[key]

        def __iter__(self):
            return iter(self.fields)

        def __len__(self):
            return len(self.fields)

    run = runner(predict_fn=lambda data, model: Fields(y=data))
    replies = answers(run, [[[n]] for n in range(3)])
    assert [json.loads(body) for *_, body in replies] == [{"y": [[n]]} for n in range(3)]


def reusing(model_dir):
    """A model that writes every output into the same buffer."""
    buffer = torch.zeros(8, 1)
    return lambda data: buffer[: len(data)].copy_(data * 2)


def test_a_generator_from_batch_predict_fn_may_yield_the_same_buffer():
    run = runner(model_fn=reusing, batch_predict_fn=lambda xs, model: map(model, xs))
    assert [body for *_, body in answers(run, [[[1]], [[2]]])] == [b"[[2.0]]", b"[[4.0]]"]


@pytest.mark.parametrize(
    "hook",
    [
        {"predict_fn": lambda data, model: model(data)},
        {"predict_fn": lambda data, model: model(data).numpy()},
        {"batch_predict_fn": lambda inputs, model: list(model(torch.cat(inputs)).split(1))},
    ],
)
def test_output_fn_may_call_the_model_while_other_predictions_wait(hook):
    model = reusing(None)

    def output_fn(prediction, accept):
        values = prediction.tolist()
        model(torch.zeros(8, 1))
        return values

    run = runner(model_fn=lambda model_dir: model, output_fn=output_fn, **hook)
    replies = answers(run, [[[n]] for n in range(4)])
    assert [json.loads(body) for *_, body in replies] == [[[2 * n]] for n in range(4)]


def test_the_model_and_the_session_reach_output_fn_uncopied():
    model, request = {"index": torch.ones(9)}, Request("id", Headers(), b"", None, None)
    request.session = {"history": []}
    prediction = model, request.session, request.session["history"]
    copied = load(model_fn=lambda model_dir: model)[0].backend.snapshot(request, prediction).value
    assert list(map(id, copied)) == list(map(id, prediction))


def test_the_session_reaches_output_fn_uncopied_from_each_record():
    def output_fn(session, accept):
        session["records"] += 1
        return ""

    kind = "application/jsonlines"
    request = Request("id", Headers(), b'{"inputs": 1}\n{"inputs": 2}', kind, kind)
    request.session = {"records": 0}
    run = runner(
        "loop", "huggingface", predict_fn=lambda data, model: request.session, output_fn=output_fn
    )
    assert [reply.status for _, reply in run([request])] == [200]
    assert request.session == {"records": 2}


def test_a_copied_prediction_is_marked_so_that_it_need_not_be_copied_again():
    executor, _ = load(
        batch_predict_fn=lambda inputs, model: inputs,
        output_fn=lambda prediction, accept: prediction.tolist(),
    )
    requests = [Request("id", Headers(), b"[%d]" % n, "application/json", None) for n in (1, 2)]
    outcomes = dict(executor.predict({request: executor.decode(request) for request in requests}))
    assert all(type(outcome) is Snapshot and outcome.is_complete for outcome in outcomes.values())
    assert [executor.encode(*pair).body for pair in outcomes.items()] == [b"[1.0]", b"[2.0]"]


def test_a_reply_is_not_changed_by_the_next_use_of_its_buffer():
    buffer = bytearray(1)

    def output_fn(prediction, accept):
        buffer[0] = int(prediction)
        return buffer

    run = runner("loop", output_fn=output_fn)
    assert [body for *_, body in answers(run, [[1], [2]])] == [b"\2", b"\4"]


def test_a_saved_tensor_holds_nothing_that_an_earlier_call_left_in_its_buffer():
    run = runner("loop", model_fn=reusing, output_fn=lambda prediction, accept: prediction)
    *_, body = answers(run, [[[1], [2]], [[3]]])[1]
    assert torch.load(io.BytesIO(body)).untyped_storage().nbytes() == 4


@pytest.mark.parametrize("hook", [None, "predict_fn", "output_fn"])
def test_each_record_of_json_lines_keeps_its_own_prediction(hook):
    buffer, result = torch.zeros(1), {}

    def output_fn(prediction, accept):
        result["value"] = prediction
        return result

    hooks = {"predict_fn": lambda record, model: model(record["inputs"]), "output_fn": output_fn}
    chosen = {hook: hooks[hook]} if hook else {}
    run = runner("loop", "huggingface", model_fn=lambda model_dir: buffer.fill_, **chosen)
    kind = "application/jsonlines"
    ((*_, body),) = answers(run, [(b'{"inputs": 1}\n{"inputs": 2}', kind, kind)])
    expected = [{"value": [n]} if hook == "output_fn" else [n] for n in (1, 2)]
    assert list(map(json.loads, body.splitlines())) == expected


def test_a_deeply_nested_input_harms_no_other():
    run = runner(input_fn=lambda body, kind: json.loads(body), predict_fn=lambda data, model: 1)
    deep = (b'{"a":' * 600 + b"1" + b"}" * 600, "application/json", None)
    assert [status for status, *_ in answers(run, [deep, [1]])] == [200, 200]


@pytest.mark.parametrize("depth", range(300, 500, 40))
def test_inputs_whose_shapes_are_too_deep_to_compare_run_alone(depth):
    run = runner(model_fn=lambda model_dir: lambda rows, options: rows)
    body = b'{"rows": [[1]], "options": ' + b'{"a":' * depth + b"{}" + b"}" * (depth + 1)
    replies = answers(run, [(body, "application/json", None)] * 2 + [{"rows": [[2]], "options": 0}])
    assert [status for status, *_ in replies] == [200] * 3


def test_a_call_that_runs_out_of_memory_is_halved():
    calls = []
    predict = recording(calls, lambda data: data if len(data) <= 2 else torch.empty(2**50))
    replies = answers(runner(predict_fn=predict), [[[n]] for n in range(9)])
    assert [json.loads(body) for *_, body in replies] == [[[n]] for n in range(9)]
    assert [rows for rows, _ in calls] == [1, 8, 4, 2, 2, 4, 2, 2]


@pytest.mark.parametrize(
    "hook",
    [
        {"predict_fn": lambda data, model: data},
        {"predict_fn": torch.inference_mode()(lambda data, model: data * 2)},
        {"batch_predict_fn": lambda inputs, model: torch.cat(inputs).split(1)},
    ],
)
def test_a_saved_tensor_holds_no_other_callers_rows(hook):
    run = runner(output_fn=lambda prediction, accept: prediction, **hook)
    for *_, body in answers(run, [[[1, 2]], [[3, 4]], [[5, 6]]]) + answers(run, [[[1, 2]]] * 2):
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
    )
    replies = [json.loads(body) for *_, body in answers(run, [[[0]], [[1]], [[5]]])]
    assert replies[1:] == [[[[2]], [[1]], [[2]]], [[[6]], [[5]], [[6]]]]
    assert calls == [[[0]], [[1], [5]]]


@pytest.mark.parametrize(
    ("hooks", "reason"),
    [
        ({"predict_fn": lambda data, model, context: data}, "predict_fn takes the context"),
        ({"transform_fn": lambda model, body, kind, accept: body}, "transform_fn"),
    ],
)
def test_some_scripts_are_never_joined(hooks, reason):
    executor, (note,) = load(**hooks)
    assert executor.backend.capabilities.batch_mode == "loop"
    assert reason in note


def test_the_wrong_number_of_predictions_is_an_error():
    ((status, _, body),) = answers(runner(batch_predict_fn=lambda inputs, model: []), [[1]])
    assert status == 500
    assert b"returned 0 predictions for 1 inputs" in body


@pytest.mark.parametrize("names", [["label"], ["label", "score"]])
def test_a_table_that_yields_the_names_of_its_columns_is_not_shared_out(names):
    class DataFrame:
        ndim, columns = 2, names

        def __len__(self):
            return 1

        def __iter__(self):
            return iter(self.columns)

    ((status, _, body),) = answers(runner(batch_predict_fn=lambda xs, model: DataFrame()), [[1]])
    assert (status, b"returned a DataFrame for 1 inputs" in body) == (500, True)


@pytest.mark.parametrize("mode", ["concat", "list"])
def test_input_fn_may_reuse_its_buffer(mode):
    buffer = torch.zeros(1, 1)
    hooks = {"input_fn": lambda body, _: buffer.copy_(torch.tensor(json.loads(body)))}
    if mode == "list":
        hooks["batch_predict_fn"] = lambda inputs, model: list(map(model, inputs))
    replies = answers(runner(**hooks), [[[n]] for n in range(4)])
    assert [json.loads(body) for *_, body in replies] == [[[2 * n]] for n in range(4)]


@pytest.mark.parametrize("convert", [lambda head: head, torch.Tensor.tolist])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_list_of_two_heads_is_not_shared_out_between_two_callers(convert, rows):
    def heads(inputs, model):
        return [convert(torch.cat(inputs) * factor) for factor in (2, 3)]

    replies = answers(runner(batch_predict_fn=heads), [[[1]] * rows, [[2]]])
    assert [status for status, *_ in replies] == [500, 500]


def test_an_exception_that_was_only_returned_is_logged_without_a_traceback(caplog):
    answers(runner(batch_predict_fn=lambda inputs, model: [ValueError("v")]), [[1]])
    assert [record.exception for record in caplog.records] == [""]
