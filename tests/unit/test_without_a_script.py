"""A model with no script takes a shorter way, which must end where the usual one does."""

import json
import random
import types

import pytest
import torch
from support.defaults import CSV, JSON, NPY, executor_for, npy
from torch import nn

from sageserve.backends.request import DECODE, ENCODE, PREDICT, WAIT, Headers, Request

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class Several(nn.Module):
    def forward(self, rows):
        if bool((rows == 13).any()):
            raise ValueError("unlucky")
        return rows.sum(), {"logs": rows.log()}


def add_one(module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0] + 1


def negate(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return -output


def runner(folder, script=None, **options):
    return executor_for(script, folder, **options)[0].run


def answer(run, *fields):
    ((_, reply),) = run([Request("id", Headers(), *fields)])
    return reply.status, dict(reply.headers), bytes(reply.body)


def random_request(chance):
    width = chance.choice([2, 2, 2, 3])
    rows = [[chance.choice([0, 1, -2.5, 13, 1e300]) for _ in range(width)] for _ in range(2)]
    table = json.dumps(rows[: chance.choice([1, 2])]).encode()
    body = chance.choice(
        [(table, JSON)] * 6
        + [(table, "a/b"), (table, None), (table[:-1], JSON), (b"[1, 2]", JSON), (b"", JSON)]
        + [(b"[[1, 2], [3]]", JSON), (b"1,2", CSV), (npy(rows), NPY)]
    )
    return *body, chance.choice([None, JSON, "*/*", "application/*", CSV, "a/b"])


@pytest.mark.parametrize("options", [{}, {"batch_transform": True}, {"default_accept": CSV}])
@pytest.mark.parametrize("model", [nn.Linear(2, 3), Several()], ids=["linear", "several"])
def test_it_answers_as_with_a_script_that_changes_nothing(tmp_path, model, options):
    torch.jit.script(model).save(tmp_path / "model.pt")
    script = types.ModuleType("script")
    script.pre_model_fn = lambda model_dir: None
    short, usual = runner(tmp_path, **options), runner(tmp_path, script, **options)
    chance, statuses = random.Random(0), set()
    for fields in (random_request(chance) for _ in range(300)):
        got = answer(short, *fields)
        assert got == answer(usual, *fields), fields
        statuses.add(got[0])
    assert statuses >= {200, 400, 406, 415}


@pytest.mark.parametrize(
    ("register", "hook", "expected"),
    [("register_forward_pre_hook", add_one, [[3]]), ("register_forward_hook", negate, [[-2]])],
)
def test_hooks_that_were_saved_with_the_model_still_run(tmp_path, register, hook, expected):
    getattr(model := nn.ReLU(), register)(hook)
    torch.jit.script(model).save(tmp_path / "model.pt")
    assert json.loads(answer(runner(tmp_path), b"[[2]]", JSON, None)[2]) == expected


def test_each_step_is_timed_and_the_callers_gradients_stay_on(tmp_path):
    torch.jit.script(nn.Linear(2, 3)).save(tmp_path / "model.pt")
    request = Request("id", Headers(), b"[[1, 2]]", JSON, None)
    list(runner(tmp_path)([request]))
    request.begin(WAIT)
    assert all(request.seconds[step] > 0 for step in (DECODE, PREDICT, ENCODE))
    assert torch.is_grad_enabled()
