"""Chooses which configuration to try next. It knows nothing of how a trial is measured."""
