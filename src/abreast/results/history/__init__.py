"""Many saved runs: where a team keeps them, their index, and the steps in their figures."""
