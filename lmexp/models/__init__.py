"""Language models, and the ways their weights come in and go out."""

from lmexp.models.base import LanguageModel, StagedModel, meta_parameters
from lmexp.models.decoder import Decoder
from lmexp.models.generate import generate_text
from lmexp.models.weights import materialise, starting_weights

__all__ = [
    "Decoder",
    "LanguageModel",
    "StagedModel",
    "generate_text",
    "materialise",
    "meta_parameters",
    "starting_weights",
]
