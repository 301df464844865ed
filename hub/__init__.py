"""Publish verified exports to the Hugging Face Hub, one or a whole run, and check them there."""

from .pushing import Pushed, push
from .run.summary import SeriesResult, StepResult
from .series_runner import series
from .verifying import Verified, verify

__all__ = ["Pushed", "SeriesResult", "StepResult", "Verified", "push", "series", "verify"]
