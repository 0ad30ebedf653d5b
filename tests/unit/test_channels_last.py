import pytest
import torch
from support.defaults import backend_for

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.conv(x).relu_()


class Views(Plain):
    def forward(self, x):
        return self.conv(x).view(x.shape[0], -1)


class Strides(Plain):
    def forward(self, x):
        return self.conv(x).as_strided([8], [1])


class EditsTheSource(Plain):
    def forward(self, x):
        y = self.conv(x)
        flat = y.flatten(1)
        y.relu_()
        return flat


class EditsAReshape(Plain):
    def forward(self, x):
        y = self.conv(x)
        y.flatten(1)[:, 0] = 7.0
        return y


@pytest.mark.parametrize(
    "save", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(2, 3, 8, 8))]
)
@pytest.mark.parametrize(
    ("kind", "wanted", "own_predict", "changes"),
    [
        (Plain, True, False, True),
        (Plain, False, False, False),
        (Plain, True, True, False),
        (Views, True, False, False),
        (Strides, True, False, False),
        (EditsTheSource, True, False, False),
        (EditsAReshape, True, False, False),
    ],
)
def test_the_layout_never_changes_an_answer(tmp_path, save, kind, wanted, own_predict, changes):
    torch.manual_seed(0)
    original, images = kind().eval(), torch.randn(2, 3, 8, 8)
    save(original).save(str(tmp_path / "model.pt"))
    hooks = ["predict_fn"] if own_predict else []
    backend = backend_for(tmp_path, hooks=hooks, channels_last=wanted)
    for _ in range(3):
        prediction = backend.call_model(images)
        torch.testing.assert_close(prediction, original(images), check_stride=True)
    assert backend.model.conv.weight.is_contiguous() != changes
