"""Learn from bags: examples that are whole samples of points with one label."""
