"""The folder that an export produces, and what it says about itself."""
