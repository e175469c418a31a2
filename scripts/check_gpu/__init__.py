"""Checks that need a real GPU. docs/dev/selftest.md says how to run them."""
