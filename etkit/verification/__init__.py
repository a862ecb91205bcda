"""Compare a written bundle with the unmodified transformers model."""
