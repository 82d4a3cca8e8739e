"""The HTTP server's default limits. The command's help shows them whether or not the server's extra is installed."""

MAX_REQUESTS = 256
MAX_BODY_BYTES = 4 * 2**20
