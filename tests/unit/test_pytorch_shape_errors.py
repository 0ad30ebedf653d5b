"""A caller who sends the wrong shape is told torch's reason, and never a script's own text."""

import pytest
import torch
from support.defaults import bound
from torch import nn

from sageserve.backends.pytorch.predict import wrong_shape

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SECRET = "bad pool size at db://shop:secret@orders"
TABLE = torch.ones(2, 4)


def refusal(model, *shape):
    data = torch.ones(shape)
    with pytest.raises(Exception) as caught:
        bound(model).call_model(data)
    return str(wrong_shape(data, caught.value)), str(caught.value)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4, 2), (1, 3)),
        (lambda: torch.jit.script(nn.Linear(4, 2)), (1, 3)),
        (lambda: torch.export.export(nn.Linear(4, 2), (TABLE,)).module(), (2, 3)),
        (lambda: nn.Conv2d(3, 2, 3), (1, 1, 5, 5)),
        (lambda: nn.Conv2d(3, 2, 3), (1, 3)),
        (lambda: nn.Conv2d(3, 2, 3), (1, 3, 1, 1)),
        (lambda: nn.MaxPool2d(2), (1, 1, 1, 1)),
        (lambda: nn.BatchNorm1d(4), (2, 3)),
        (lambda: nn.BatchNorm1d(4), (4,)),
        (lambda: torch.jit.script(nn.BatchNorm2d(4)), (2, 3)),
        (lambda: nn.LayerNorm(4), (2, 3)),
        (lambda: nn.GroupNorm(2, 4), (2, 3)),
        (lambda: nn.GroupNorm(2, 4), (2, 6)),
        (lambda: nn.LSTM(4, 2), (1, 1, 3)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), (1, 1, 3)),
        (lambda: nn.Flatten(), (3,)),
        (lambda: nn.Unflatten(1, (2, 2)), (1, 3)),
        (lambda: lambda x: x + TABLE, (2, 3)),
        (lambda: lambda x: x.expand(2, 4), (1, 3)),
        (lambda: lambda x: x.view(-1, 4), (1, 3)),
        (lambda: lambda x: torch.cat([x, TABLE]), (1, 3)),
        (lambda: lambda x: torch.cat([x, TABLE]), (3,)),
        (lambda: lambda x: x[:, 5], (1, 3)),
        (lambda: lambda x: x[:, 5], (3,)),
    ],
)
def test_torchs_own_complaint_is_quoted(make, shape):
    message, complaint = refusal(make(), *shape)
    start = f"The model does not take an input of shape {list(shape)}: "
    assert message.startswith(start)
    assert message.removeprefix(start).partition(". Send the shape")[0] in complaint


class Raises(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def forward(self, rows):
        if len(rows):
            raise ValueError(self.text)
        return rows


@pytest.mark.parametrize(
    "make",
    [
        lambda: Raises(SECRET),
        lambda: torch.jit.script(Raises(SECRET)),
        lambda: lambda rows: torch._assert(False, SECRET),
    ],
)
def test_a_scripts_own_text_goes_only_to_the_log(make, caplog):
    message, _ = refusal(make(), 1, 3)
    assert "shape [1, 3], and the log has its reason" in message
    assert ("secret" in message, SECRET in caplog.text) == (False, True)


def test_text_around_torchs_complaint_is_left_out():
    complaint = "mat1 and mat2 shapes cannot be multiplied (1x3 and 4x2)"
    message, _ = refusal(Raises(f"{SECRET}: {complaint} {SECRET}"), 1, 3)
    assert ("secret" in message, complaint in message) == (False, True)
