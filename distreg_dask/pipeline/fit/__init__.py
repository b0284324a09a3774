"""The stages that choose settings, solve for the coefficients and calibrate a model."""
