"""The session for clients in other processes: JSON-RPC and MCP."""
