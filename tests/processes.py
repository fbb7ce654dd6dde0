"""Other processes: a fresh Python, and a compiler with an old assembler."""

import subprocess
import sys

# Makes these packages look uninstalled, as on a machine that only serves.
LEAN = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'timm', 'onnx', 'onnxsim']))\n"
MAIN = "from swin_deploy.cli import main; main()"
# What the assembly of each instruction set contains, as a pattern for grep.
ASSEMBLY = {"AVX-VNNI": "{vex}", "AMX": "%tmm"}


def python(code, *arguments, status=0, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def old_compiler(folder, *unknown):
    """The command for g++ with an assembler that rejects the named instruction sets, as older binutils do."""
    patterns = " ".join(f"-e '{ASSEMBLY[name]}'" for name in unknown)
    assembler = folder / "binutils/as"
    assembler.parent.mkdir()
    assembler.write_text(f"""#!/bin/sh
for source; do :; done  # The last argument.
if grep -qF {patterns} "$source"; then echo "Error: no such instruction" >&2; exit 1; fi
exec as "$@"
""")
    assembler.chmod(0o755)
    return ["g++", f"-B{assembler.parent}"]
