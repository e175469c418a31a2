"""Tools for developing and packaging cuesta."""
