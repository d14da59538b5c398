"""Measures variants side by side until each has a verdict. Start with the docstring of `engine.py`."""
