"""The jobs that users ask for. Each chooses what to measure, returns a Run and prints nothing."""
