"""The inputs on which each kind of model is surveyed and calibrated."""
