"""Loads the models for a command."""

import transformers

from service.cli.shared import note
from service.model.pair import ModelPair
from service.options import ModelOptions


def announce(options: ModelOptions) -> None:
    note(f"Loading {options.content_model} and {options.context_model}")
    transformers.logging.set_verbosity_error()  # What it warns of is either refused or harmless.


def load_models(options: ModelOptions) -> ModelPair:
    announce(options)
    return ModelPair.load(options)
