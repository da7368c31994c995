"""Stockade as an environment for mini-swe-agent."""

from stockade.broker.adapters.mini_swe_environment import StockadeEnvironment

__all__ = ["StockadeEnvironment"]
