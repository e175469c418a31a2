"""Makes the models under tests/fixtures."""
