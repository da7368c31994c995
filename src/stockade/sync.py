"""Stockade for blocking code."""

from stockade.broker.bridges.facade import Exposure
from stockade.broker.bridges.sync import Events, Job, Opening, Session, Shell, open_session

__all__ = ["Events", "Exposure", "Job", "Opening", "Session", "Shell", "open_session"]
