"""The `abreast` application, the pytest plugin and the GitHub Action."""
