"""Downloads files from the Hugging Face hub. Each is requested by name, because a mirror may not list files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from swin_deploy.errors import InputError, first_line


class Repository:
    """One commit of a model's repository on the hub.

    The first download fixes the commit, so a push between two downloads cannot mix the files of two models.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def fetch(self, file: str) -> Path | None:
        """Return a file's local path, or None if the hub says that it does not exist. Any other failure is an error."""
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
        """As `fetch`, for a file that few models have.

        Most tools never ask for such a file, so a cache that they filled does not record its absence. Offline, it is
        then taken as absent, and that is added to `guesses`.
        """
        from huggingface_hub import constants

        try:
            return self.fetch(file)
        except InputError:
            if not constants.HF_HUB_OFFLINE or guesses is None:
                raise
            guesses.append(f"{self._name} has no {file}, which cannot be checked offline")
            return None

    def first_of(self, files: Sequence[str]) -> Path:
        """Fetch the first of these files that exists."""
        for file in files:
            if path := self.fetch(file):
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
