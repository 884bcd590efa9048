"""MLflow's server, with one more page.

MLflow forgets a saved view on a reload. That page makes the view the browser's own, and then opens it.
"""

from importlib.resources import files

from mlflow.server import app as pages
from mlflow.server.fastapi_app import app as app

from capsbench.tracking.ui import APP

pages.add_url_rule(f"/{APP}", APP, files("capsbench.tracking").joinpath("front.html").read_bytes)
