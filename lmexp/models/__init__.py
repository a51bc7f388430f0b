"""Language models, and the ways their weights come in and go out."""

from lmexp.models.base import LanguageModel, StagedModel, meta_parameters

__all__ = ["LanguageModel", "StagedModel", "meta_parameters"]
