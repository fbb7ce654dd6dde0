"""Running Python in a fresh process."""

import subprocess
import sys

# Makes these packages look uninstalled, as on a machine that only serves.
LEAN = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'timm', 'onnx', 'onnxsim']))\n"
MAIN = "from swin_deploy.cli import main; main()"


def python(code, *arguments, status=0, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
