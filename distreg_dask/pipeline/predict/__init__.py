"""The stage that predicts with a model, and model files."""
