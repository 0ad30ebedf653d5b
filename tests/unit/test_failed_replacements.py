"""What callers and the log are told about a model whose workers cannot load."""

import pytest
from support.scripted import Rig

from sageserve.errors import Unavailable
from sageserve.protocol import messages


def test_the_cause_of_a_failed_replacement_goes_only_to_the_log(caplog):
    rig = Rig()
    rig.live[0].die()
    for _ in range(3):
        rig.live[0].report(messages.Failed("OSError: the password is hunter2"))
        rig.live[0].die()
        rig.clock.run(3)
    with pytest.raises(Unavailable, match="keep failing to load") as refusal:
        rig.submit()
    assert "hunter2" in caplog.text and "hunter2" not in str(refusal.value)
