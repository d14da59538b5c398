"""Models for `abreast model`: loading them, making their inputs and reference outputs, and exporting them.

Only `spec` and `session` are imported outside the measured environment. The rest needs numpy, and a framework when
the model uses one.
"""
