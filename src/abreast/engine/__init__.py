"""Starts, warms, checks, alternates and stops: `engine.measure(contests, crew, budget)`."""
