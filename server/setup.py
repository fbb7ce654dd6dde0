"""swin-deploy-server: the same code as swin-deploy, with only the dependencies that running a bundle needs."""

import configparser
import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.sdist import sdist

# In a checkout, the main project is the parent folder. An sdist carries a copy of it in this subfolder.
COPY_IN_SDIST = Path("main-project")
MAIN = COPY_IN_SDIST if COPY_IN_SDIST.is_dir() else Path("..")

# ONNX Runtime and Pillow also work with NumPy 1, which older releases of Triton's Python backend need.
NUMPY = "numpy>=1.26"
# The dependencies and extras that the server takes from setup.cfg, with the versions given there.
SHARED = ("click", "filelock", "jinja2", "loky", "onnxruntime", "pillow", "pydantic", "rich", "tifffile")
GPU_EXTRAS = ("tensorrt", "tensorrt-rtx", "tensorrt-cu12", "tensorrt-rtx-cu12", "pycuda")
EXTRAS = (*GPU_EXTRAS, "ray", "coco", "codecs", "maps", "parquet", "portable", "prompts", "serve")

config = configparser.ConfigParser()
config.read_string((MAIN / "setup.cfg").read_text("utf-8"))
requirements = {line.partition(">")[0]: line for line in config["options"]["install_requires"].split()}
folders = dict(line.split(" = ") for line in config["options"]["package_dir"].strip().splitlines())
extras = {name: config["options.extras_require"][name].split() for name in EXTRAS}
kernel_build = runpy.run_path(str(MAIN / "setup.py"))["BUILD"]


class SelfContainedSdist(sdist):
    """An sdist that includes the main project's code, which setuptools leaves out because it is in another folder."""

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, [file for file in files if not Path(file).is_relative_to(MAIN)])
        copy = base_dir / COPY_IN_SDIST
        for folder in folders.values():
            shutil.copytree(MAIN / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        for name in ("setup.py", "setup.cfg"):
            shutil.copy(MAIN / name, copy)


setup(
    name="swin-deploy-server",
    version=runpy.run_path(str(MAIN / "swin_deploy/version.py"))["VERSION"],
    description="Run swin-deploy bundles, without PyTorch",
    license_expression=config["metadata"]["license"],
    license_files=["LICENSE"],
    python_requires=config["options"]["python_requires"],
    packages=config["options"]["packages"].split(),
    package_dir={package: str(MAIN / folder) for package, folder in folders.items()},
    package_data={package: text.split() for package, text in config["options.package_data"].items()},
    include_package_data=False,
    install_requires=[NUMPY, *(requirements[name] for name in SHARED)],
    extras_require=extras,
    entry_points={"console_scripts": [config["options.entry_points"]["console_scripts"].strip()]},
    ext_modules=kernel_build["ext_modules"],
    cmdclass=kernel_build["cmdclass"] | {"sdist": SelfContainedSdist},
)
