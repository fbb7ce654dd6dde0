"""Functions and classes that earlier releases offered, on top of today's code. Nothing in swin-deploy uses them.

Each is reached under its earlier name, through `moved.py`.
"""

from swin_deploy.values.recipes import RECIPES

MIN_SQNR = {recipe.precision: recipe.tolerance.outputs for recipe in RECIPES}
