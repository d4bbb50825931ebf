"""Loads the models for a command."""

import torch
import transformers

from service.cli.shared import note
from service.machine import processor_quota
from service.model.pair import ModelPair
from service.options import ModelOptions


def prepare(options: ModelOptions) -> None:
    note(f"Loading {options.content_model} and {options.context_model}")
    transformers.logging.set_verbosity_error()  # What it warns of is either refused or harmless.
    if quota := processor_quota():  # Threads past it would spin while the others are throttled.
        torch.set_num_threads(min(torch.get_num_threads(), quota))


def load_models(options: ModelOptions) -> ModelPair:
    prepare(options)
    return ModelPair.load(options)
