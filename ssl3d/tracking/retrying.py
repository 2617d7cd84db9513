"""Retrying a server's passing errors.

MLflow's client waits four minutes for a dead server, and never repeats a request that creates something.
A sync can repeat any request, since it finds and removes what was made twice.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from requests import RequestException

PAUSES = (0.0, 1.0, 2.0, 4.0)
"""The seconds before each further attempt."""


class RetryingClient:
    """An MLflow client whose calls are tried again after a passing error."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_retry, getattr(self._client, name))


def _retry(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for pause in PAUSES:
        try:
            return method(*arguments, **options)
        except (MlflowException, RequestException) as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return method(*arguments, **options)


def is_passing(error: MlflowException | RequestException) -> bool:
    """Tell whether the server is away or in trouble, as opposed to refusing this request."""
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
    else:
        status = 503 if error.response is None else error.response.status_code
    return status >= 500 or status in (408, 429)
