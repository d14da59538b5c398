"""The former place of `abreast.worker.backends.tasks`."""

from abreast.worker.backends.tasks import load

__all__ = ["load"]
