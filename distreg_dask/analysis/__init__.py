"""What a study says about its own model: scores, reliance, and advice on collecting data."""
