"""Find a model's files, and open it without loading its weights."""
