"""Stockade as a workspace backend for Pydantic AI."""

from stockade.broker.adapters.pydantic_ai_workspace import StockadeWorkspace

__all__ = ["StockadeWorkspace"]
