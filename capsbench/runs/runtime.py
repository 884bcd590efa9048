"""Where and how runs are carried out. None of this is part of a run's name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from capsbench.records.folders import RunFolder
from capsbench.settings.definition import Settings


@dataclass(frozen=True)
class Runtime:
    """A field with a description is a keyword of `train` and `sweep`, and a flag."""

    results_dir: Path
    data_dir: Annotated[Path, "By default $CAPSBENCH_DATA, or else your cache folder."]
    device: Annotated[str | None, "cuda, cuda:N, mps or cpu. By default the first that is there."] = None
    deterministic: Annotated[bool, "On a GPU, use repeatable kernels only."] = False
    compile: Annotated[bool | None, "torch.compile. By default on CUDA, from 100,000 steps."] = None
    shared_device: Annotated[bool, "Keep its speeds out of tables, even if no other work is seen."] = False
    checkpoint_seconds: Annotated[float, "Time between checkpoints. By default 30."] = 30
    kernels: tuple[str, ...] | None = None  # a record's, to train on its CPU back end and not on the fastest

    def folder(self, settings: Settings) -> RunFolder:
        return RunFolder(self.results_dir / settings.run_id)


RUNTIME_OPTIONS = {name: kind for name, kind in Runtime.__annotations__.items() if hasattr(kind, "__metadata__")}
