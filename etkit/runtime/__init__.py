"""Run a bundle. Nothing here imports the exporter."""
