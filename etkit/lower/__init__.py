"""Backends: each turns the same graphs into files."""
