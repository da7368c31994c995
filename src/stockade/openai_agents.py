"""Stockade as a sandbox client for the OpenAI Agents SDK."""

from stockade.broker.adapters.openai_agents_sandbox import StockadeSandboxClient

__all__ = ["StockadeSandboxClient"]
