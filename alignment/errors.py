"""The one error that this package reports."""


class AlignmentError(Exception):
    """An input that cannot be fitted or merged. The message names the cause."""
