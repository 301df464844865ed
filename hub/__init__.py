"""Publish verified exports to the Hugging Face Hub: one, or a whole training run."""

from .pushing import Pushed, push
from .series_runner import SeriesResult, series
from .series_step import StepResult

__all__ = ["Pushed", "SeriesResult", "StepResult", "push", "series"]
