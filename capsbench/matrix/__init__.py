"""Many runs: planning them, and carrying them out on one machine or on Slurm."""
