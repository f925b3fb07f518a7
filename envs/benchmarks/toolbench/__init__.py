"""Implements ToolBench, in which the policy answers a request by calling web APIs, recorded or behind a server."""
