"""A whole model that cannot fit is refused before the slow steps."""

import pytest
import torch

from swin_deploy import InputError
from tests.processes import python
from tests.whole.tiny import Tiny, export

CAPPED = """
import resource, sys, swin_deploy
from tests.whole.tiny import Tiny
resource.setrlimit(resource.RLIMIT_DATA, (6 * 10**9, 6 * 10**9))
try:
    swin_deploy.export(Tiny(), sys.argv[1], outputs="model", size=2048, batch=1024)
except swin_deploy.InputError as error:
    print(error)
"""


@pytest.mark.thorough
def test_under_a_memory_cap(tmp_path):
    assert "GB of memory, and there are 6.0 GB" in python(CAPPED, tmp_path / "bundle").stdout


def test_large_tensors_inside_the_model_count_and_the_large_size_is_never_run(tmp_path, monkeypatch):
    class Widening(Tiny):
        def forward(self, image):
            if image.shape[-1] > 1000:
                pytest.fail("it ran at the large size")
            return super().forward(image) + torch.cat([image] * 100, 1).mean()

    monkeypatch.setattr("swin_deploy.making.model.memory.memory_limit", lambda: 8e9)
    with pytest.raises(InputError, match=r"at least 1\d\.\d GB of memory"):
        export(Widening(), tmp_path, size=2048)


def test_the_largest_batch_is_not_run_if_it_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("swin_deploy.making.parity.images.memory_limit", lambda: 0.7e9)
    report = export(Tiny(), tmp_path, size=64, batch="1:1:1024").manifest.parity
    assert [stage.status for stage in report.stages if stage.check == "batch"] == ["not run"]
    assert "at a batch of 1024" in report.verdict
