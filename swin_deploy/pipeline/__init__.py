"""The steps in order: from a source to a bundle, and from a bundle to its plan."""

from swin_deploy.moved import forwarded

# `build` runs without torch, so the export is imported only on demand.
__getattr__ = forwarded(__name__, export_bundle="pipeline.export")
