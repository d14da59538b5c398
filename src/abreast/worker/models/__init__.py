"""Models for `abreast model`: loading them, making their inputs and right answers, and exporting them.

Only `spec` is imported outside the measured environment. The rest needs numpy, and a framework when asked for one.
"""
