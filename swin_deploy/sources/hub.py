"""Files of one commit on the Hugging Face hub. They are asked for by name, as a mirror need not list them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from swin_deploy.errors import InputError, first_line


class Repository:
    """The first file that arrives settles the commit, so that a push cannot mix two models."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision

    def fetch(self, file: str) -> Path | None:
        """A file's path, or None if the hub has said that there is none. Not knowing is an error."""
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(self._name, file, revision=self._revision))
        except Exception as error:
            if self._absent(file, error):
                return None
            raise self._refusal(f"{file}: {first_line(error.__cause__ or error)}") from error
        self._revision = path.parent.name
        return path

    def fetch_rare(self, file: str, guesses: list[str] | None) -> Path | None:
        """Few models have this file and most tools never ask for it, so offline a cache that cannot tell is a guess."""
        from huggingface_hub import constants

        try:
            return self.fetch(file)
        except InputError:
            if not constants.HF_HUB_OFFLINE or guesses is None:
                raise
            guesses.append(f"{self._name} has no {file}, which cannot be checked offline")
            return None

    def first_of(self, files: Sequence[str]) -> Path:
        if path := next(filter(None, map(self.fetch, files)), None):
            return path
        raise self._refusal(f"it has no {files[0]}")

    def _absent(self, file: str, error: Exception) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, errors, try_to_load_from_cache

        if not isinstance(error, errors.EntryNotFoundError):
            return False
        # The client gives the same error for a 404, a 503 and offline mode. The hub's 404s leave a mark in the cache.
        answers = (getattr(failure, "response", None) for failure in (error, error.__cause__))
        marked = try_to_load_from_cache(self._name, file, revision=self._revision) is _CACHED_NO_EXIST
        return marked or any(getattr(answer, "status_code", None) == 404 for answer in answers)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._name} is not a local path, and the Hugging Face hub did not serve it ({cause}). "
            "Check the name, --revision, your network and your access, or give a downloaded folder."
        )
