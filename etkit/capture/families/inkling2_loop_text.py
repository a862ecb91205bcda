"""Inkling 2's looped model adds layers to its cache, as Dory does."""

from etkit.capture.families.dory import Looped

FAMILY = Looped
