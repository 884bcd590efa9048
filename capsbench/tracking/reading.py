"""Records as a team's MLflow server holds them."""

from pathlib import Path
from urllib.parse import unquote

from capsbench.errors import UserError, describe, without_secrets
from capsbench.records.results import Results
from capsbench.tracking import content
from capsbench.tracking.store import chosen_experiment, connect, search_all


def read_mlflow(uri: str) -> Results:
    """Every study, and every run that has ended, without its curves."""
    is_sqlite = uri.startswith("sqlite:///")
    if "://" not in uri or (is_sqlite and not Path(unquote(uri.removeprefix("sqlite:///"))).is_file()):
        raise UserError(
            f"{without_secrets(uri)} is no MLflow store. Give http://HOST:PORT, or sqlite:///PATH/mlflow.db."
        )
    try:
        client = connect(uri)
        experiment = chosen_experiment(client)
        runs = list(search_all(client, experiment.experiment_id)) if experiment else []
    except Exception as error:
        raise UserError(f"MLflow could not be read. {describe(error)}") from error
    records, problems = {}, []
    for run in sorted(runs, key=lambda run: (run.info.status == "FINISHED", run.info.start_time)):
        if content.RECORD in run.data.tags:
            try:
                record = content.record_in(run.data.tags, f"The MLflow run {run.info.run_id}")
                records[record.run_id] = record
            except UserError as error:
                problems.append(str(error))
    plans = content.plans_in(experiment.tags, "A study in MLflow") if experiment else []
    return Results(list(records.values()), problems, plans)
