"""ToolBench: answer a request by calling web APIs, recorded or behind a server."""
