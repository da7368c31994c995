"""Stockade for asyncio."""

from stockade.broker.bridges.awaiting import Job, Session, Shell, open_session

__all__ = ["Job", "Session", "Shell", "open_session"]
