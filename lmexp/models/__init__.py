"""Language models, and the ways their weights come in and go out."""

from lmexp.models.base import LanguageModel, StagedModel, meta_parameters
from lmexp.models.decoder import Decoder
from lmexp.models.decoder.config import DecoderConfig
from lmexp.models.generate import generate_text
from lmexp.models.hub.checkpoints import open_weights
from lmexp.models.hub.export import export_model
from lmexp.models.hub.model import hugging_face
from lmexp.models.weights import materialise, starting_weights

__all__ = [
    "Decoder",
    "DecoderConfig",
    "LanguageModel",
    "StagedModel",
    "export_model",
    "generate_text",
    "hugging_face",
    "materialise",
    "meta_parameters",
    "open_weights",
    "starting_weights",
]
