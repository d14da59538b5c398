"""Models for `abreast model`: loading them, making their inputs and reference outputs, and exporting them.

They need numpy, and a framework when the model uses one.
"""
