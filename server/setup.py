"""swin-deploy-server: the same code as swin-deploy, with only the dependencies that running a bundle needs."""

import configparser
import runpy
from pathlib import Path

from setuptools import setup

# ONNX Runtime and Pillow also work with NumPy 1, which Triton's Python backend needed until recently.
NUMPY = "numpy>=1.26"
SHARED = ("click", "jinja2", "onnxruntime", "pillow", "pydantic", "rich", "tifffile")
EXTRAS = ("tensorrt", "tensorrt-rtx", "tensorrt-cu12", "tensorrt-rtx-cu12", "ray", "codecs", "pycuda")

whole = configparser.ConfigParser()
whole.read("../setup.cfg", "utf-8")
required = {line.partition(">")[0]: line for line in whole["options"]["install_requires"].split()}
packages = whole["options"]["packages"].split()
folders = dict(line.split(" = ") for line in whole["options"]["package_dir"].strip().splitlines())

setup(
    name="swin-deploy-server",
    version=runpy.run_path("../swin_deploy/version.py")["VERSION"],
    description="Run swin-deploy bundles, without PyTorch",
    license_expression=whole["metadata"]["license"],
    python_requires=whole["options"]["python_requires"],
    packages=packages,
    package_dir={package: str(Path("..", folder)) for package, folder in folders.items()},
    package_data={package: text.split() for package, text in whole["options.package_data"].items()},
    include_package_data=False,
    install_requires=[NUMPY, *(required[name] for name in SHARED)],
    extras_require={"parquet": [required["pyarrow"]]}
    | {name: whole["options.extras_require"][name].split() for name in EXTRAS},
    entry_points={"console_scripts": [whole["options.entry_points"]["console_scripts"].strip()]},
    **runpy.run_path("../setup.py")["BUILD"],
)
