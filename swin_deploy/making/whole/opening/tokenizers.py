"""Reading the tokenizer of a model that takes a prompt, as the JSON of the `tokenizers` package."""

from __future__ import annotations

from pathlib import Path

from swin_deploy.errors import InputError, first_line, require
from swin_deploy.support.textfiles import read_text

VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
BERT_FILES = ("tokenizer.json", "vocab.txt", "tokenizer_config.json")
CLIP_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def read_tokenizer_at(path: Path) -> str:
    """`path` is a folder that transformers saved a tokenizer in, or a tokenizer.json."""
    if not path.is_dir():
        tokenizers = require("tokenizers", "A prompt")
        return read_text(path, lambda text: tokenizers.Tokenizer.from_str(text).to_str())
    if not has_tokenizer(path):
        raise InputError(f"{path} has none of {', '.join(VOCABULARIES)}. Give the tokenizer's folder.")
    transformers = require("transformers", "A prompt")
    try:
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False).backend_tokenizer.to_str()
    except Exception as error:
        raise InputError(
            f"transformers cannot load the tokenizer in {path} ({first_line(error)}). Give another with --tokenizer."
        ) from error
