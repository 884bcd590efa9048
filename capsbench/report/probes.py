"""The table of accuracy under a probe."""

from collections.abc import Sequence
from functools import partial

from capsbench.report.table import Entry, Table, mean_of, slug
from capsbench.settings.wording import typed
from capsbench.verdicts.arms import Arm
from capsbench.verdicts.probes import ProbeGroup

ONE_ATTACK_NOTE = "One attack may fail on a network that is not robust. Judge by the strongest of several."
STRONGEST_NOTE = "Each run's lowest accuracy under any attack. A verdict takes only runs that were attacked alike."


def probe_table(probes: ProbeGroup, arms: Sequence[Arm]) -> Table:
    """For the arms of one study."""

    def at(arm: Arm, strength: float) -> Entry:
        return mean_of(arm, {r.settings.seed: probes.curve(r).get(strength) for r in arm.done}, digits=1, full=True)

    probed = [arm for arm in arms if any(map(probes.curve, arm.done))]
    strengths = sorted({strength for arm in probed for record in arm.done for strength in probes.curve(record)})
    rows = [[Entry(arm.dataset), Entry(arm.label), *map(partial(at, arm), strengths)] for arm in probed]
    notes = [f"Columns: {probes.unit or 'strength'}. On a fixed {probes.images:,} test images."]
    notes += [ONE_ATTACK_NOTE] if probes.is_one_attack else [STRONGEST_NOTE] if len(probes.probes) > 1 else []
    name = slug(f"probe {probes.name} {probes.images}")
    columns = ["Data set", "Router", *map(typed, strengths)]
    return Table(name, f"Accuracy (%) under {probes.name}", columns, rows, 2, notes)
