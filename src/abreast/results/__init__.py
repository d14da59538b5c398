"""What a run holds, and what follows from it: statistics, agreement of outputs, the saved format."""
