"""The parts of a report that can be asked for. `--help` lists them, so this imports nothing."""

METHODS = "methods"
# Each with how its tables' names start.
SECTIONS = {
    "overview": ("leaders",),
    "leaderboard": ("leaderboard",),
    "accuracy": ("accuracy", "assignment", "affine", "reconstruction"),
    "verdicts": ("verdicts",),
    "ranking": ("ranking",),
    "ablations": ("ablation", "decoder", "iterations"),
    "tuning": ("tuning",),
    "cost": ("throughput", "cost"),
    "evidence": ("routing", "layers", "shuffled"),
    "probes": ("probe",),
    "bench": ("bench",),
    "claims": ("conclusions", "claims"),
    "not-run": ("not-run",),
    METHODS: (),
}
