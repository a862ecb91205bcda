"""The graph that every backend is given, and the tracer that records it. Nothing here knows transformers."""
