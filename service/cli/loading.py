"""Loads the models for a command."""

import transformers

from service.cli.shared import note
from service.model.pair import ModelPair
from service.options import ModelOptions


def load_models(options: ModelOptions) -> ModelPair:
    note(f"Loading {options.content_model} and {options.context_model}")
    transformers.logging.set_verbosity_error()  # What it warns of is either refused or harmless.
    return ModelPair.load(options)
