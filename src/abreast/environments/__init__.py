"""Turns a revision or an environment into a `Side`, without changing the checkout or the environment."""
