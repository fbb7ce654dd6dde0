"""Importing what one of our extras installs."""

from __future__ import annotations

import importlib
import json
import shlex
from importlib import metadata
from types import ModuleType
from urllib.parse import urlparse

from swin_deploy.errors import require


def require_extra(module: str, purpose: str, extra: str) -> ModuleType:
    """Import a module, or raise an error with the command that installs this extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return require(module, purpose, _pip_arguments(extra))


def _pip_arguments(extra: str) -> str:
    """The project is on no index, so pip needs the folder or the wheel from which it was installed."""
    from urllib.request import url2pathname  # It loads the libraries for HTTPS.

    for name in ("swin-deploy-server", "swin-deploy"):
        for found in metadata.distributions(name=name):
            origin = json.loads(found.read_text("direct_url.json") or "{}")
            url = urlparse(origin.get("url", ""))
            if url.scheme == "file":
                editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
                return editable + shlex.quote(f"{url2pathname(url.path)}[{extra}]")
    return f"'.[{extra}]', in the project's folder"
