"""What a user can ask of a runner."""

from __future__ import annotations

from swin_deploy.bundle.recipes import PROVIDER_ROUTES

MAX_THREADS = 1024
PROVIDERS = tuple(PROVIDER_ROUTES)
