"""Run directories, and the description of the environment that a run's record stores."""
