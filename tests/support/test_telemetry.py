import os

import onnxruntime
import pytest

from swin_deploy.support.telemetry import VARIABLE, turn_off_unless_chosen
from tests.processes import python


def test_importing_the_package_turns_it_off_before_onnx_runtime_starts():
    code = f"import os, sys, swin_deploy; print(os.environ['{VARIABLE}'], 'onnxruntime' in sys.modules)"
    environment = {key: value for key, value in os.environ.items() if key != VARIABLE}
    assert python(code, env=environment).stdout == "1 False\n"


@pytest.mark.parametrize("choice", [None, "0"])
def test_a_runtime_that_has_started_is_told_unless_the_user_has_chosen(choice, monkeypatch):
    """ONNX Runtime cannot be asked whether its telemetry is on, so this watches for the call."""
    calls = []
    disable = onnxruntime.disable_telemetry_events
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append(disable()))
    monkeypatch.delenv(VARIABLE)
    if choice:
        monkeypatch.setenv(VARIABLE, choice)
    turn_off_unless_chosen()
    assert (os.environ[VARIABLE], len(calls)) == ((choice, 0) if choice else ("1", 1))
