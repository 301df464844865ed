"""Publish verified exports to the Hugging Face Hub, one or a whole run, and check them there."""

from olmo_hybrid.hub.push import Pushed, push
from olmo_hybrid.hub.run.summary import SeriesResult, StepResult
from olmo_hybrid.hub.series_runner import series
from olmo_hybrid.hub.verify import Verified, verify

__all__ = ["Pushed", "SeriesResult", "StepResult", "Verified", "push", "series", "verify"]
