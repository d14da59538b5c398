"""Starts, warms, checks, alternates and stops: `engine.measure(comparisons, pool, budget)`."""
