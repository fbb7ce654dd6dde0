"""Whatever depends on the image's size: as constants for one size, or as a small subgraph for a range of sizes."""

from swin_deploy.exporters.geometry.base import Geometry, Grid, GridValue, Partition

__all__ = ["Geometry", "Grid", "GridValue", "Partition"]
