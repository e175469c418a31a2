"""Checks that need a real card. docs/selftest.md says how to run them."""
