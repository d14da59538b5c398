"""`abreast load`: sweeps, capacity searches and comparisons of LLM servers."""
