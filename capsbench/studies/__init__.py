"""Many runs: a study is planned, tuned and run, on this machine or on Slurm."""
