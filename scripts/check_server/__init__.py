"""Checks of the server that take too long for CI. docs/dev/testing.md says how to run them."""
