"""Checks of the server that take too long for CI. docs/server.md and docs/clients.md say how to run them."""
