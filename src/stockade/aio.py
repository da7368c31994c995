"""Stockade for asyncio."""

from stockade.broker.bridges.aio import Events, Job, Opening, Session, Shell, open_session
from stockade.broker.bridges.facade import Exposure

__all__ = ["Events", "Exposure", "Job", "Opening", "Session", "Shell", "open_session"]
