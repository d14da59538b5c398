"""`abreast model`: one model, or a config's several, across backends and precisions."""
