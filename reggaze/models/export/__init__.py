"""Export of a trained model in a form that transformers and peft load without reggaze."""

from reggaze.models.export.exporter import export_model

__all__ = ["export_model"]
