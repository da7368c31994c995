"""Stockade as a sandbox backend for Deep Agents."""

from stockade.broker.adapters.deepagents_backend import StockadeSandbox

__all__ = ["StockadeSandbox"]
