"""An MCP server over stdio. It notes its start and its end in the file named by its argument."""

import os
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("calculator", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def divide(a: int, b: int) -> float:
    """Divide one number by another."""
    return a / b


@server.tool()
def crash() -> None:
    """End this process at once."""
    os._exit(1)


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a", buffering=1) as log:
        print("opened", os.getpid(), file=log)
        server.run()
        print("closed", os.getpid(), file=log)
