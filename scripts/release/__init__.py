"""Builds the packages, and checks them as a user would meet them. docs/dev/building.md says how to run these."""
