"""What a topic needs to describe its rows."""

from .bed import ROOT, Bed, Failed, Process
from .rows import Measure, Plot, Row, Target
from .trial import Skipped, Trial

__all__ = ["ROOT", "Bed", "Failed", "Measure", "Plot", "Process", "Row", "Skipped", "Target", "Trial"]
