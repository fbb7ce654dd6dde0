import sys

import pytest


@pytest.fixture
def openvino(monkeypatch):
    """Without its telemetry package, OpenVINO reports nothing."""
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    import openvino

    return openvino
