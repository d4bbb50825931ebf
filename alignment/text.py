"""Reads a user's text file."""

from pathlib import Path

from alignment.errors import AlignmentError


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AlignmentError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from error
    if not text.strip():
        raise AlignmentError(f"{path} is empty.")
    return text
