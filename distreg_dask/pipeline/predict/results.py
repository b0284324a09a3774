"""Taking the tasks' results in the driver, which holds the predictions only if it is asked to."""

from __future__ import annotations

import uuid
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from distreg_dask.core.table import Table
from distreg_dask.errors import without_secrets
from distreg_dask.output.files import parquet_bytes, part_name, write_tables
from distreg_dask.output.folders import OutputFolder
from distreg_dask.pipeline.embed.bags import warn_of_unseen
from distreg_dask.pipeline.predict.batches import NAMED_BAGS, PredictedPart
from distreg_dask.pipeline.predict.columns import PredictionColumns
from distreg_dask.pipeline.predict.request import PredictRequest
from distreg_dask.pipeline.run import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class PredictResult:
    """The outcome of `Study.write_predictions`.

    Attributes
    ----------
    output : str
        The file or folder that holds the predictions.
    model : int
        The number of the model that made them.
    n_predictions, n_flagged_rows : int
        The number of rows, and of those that are ``unusual`` or an ``extrapolation``.
    n_flagged : int
        The number of bags that have such a row.
    flagged : list of str
        The ids of the first five of those bags.
    """

    output: str
    model: int
    n_predictions: int = 0
    n_flagged_rows: int = 0
    n_flagged: int = 0
    flagged: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Predictions:
    """A request's `result`, and its `table`, which has no rows unless it was to be kept."""

    result: PredictResult
    table: Table

    def frame(self) -> pd.DataFrame:
        """Return the table as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.table)


def collect(
    run: Run,
    request: PredictRequest,
    columns: PredictionColumns,
    folder: OutputFolder | None,
    parts: Iterable[PredictedPart],
) -> Predictions:
    """Count the `parts` as they come, and complete the request's file or claimed `folder`."""
    result = PredictResult(without_secrets(request.output or ""), columns.model)
    kept, paths, unseen = [columns.empty()], list[str](), Counter[tuple[str, str]]()

    def tables() -> Iterator[Table]:
        nonlocal result
        for part in parts:
            result = replace(
                result,
                n_predictions=result.n_predictions + part.n_rows,
                n_flagged_rows=result.n_flagged_rows + part.n_flagged_rows,
                n_flagged=result.n_flagged + part.n_flagged,
                flagged=[*result.flagged, *part.flagged][:NAMED_BAGS],
            )
            unseen.update(part.unseen)
            if folder is not None and part.file is not None:
                folder.receive([part.file])
                paths.append(part.file.path)
            if part.table is not None:
                kept.extend([part.table] * request.keep_table)
                yield part.table

    if request.output is not None and folder is None:
        write_tables(chain([columns.empty()], tables()), request.output)
    else:
        deque(tables(), maxlen=0)
    if folder is not None:
        if not paths:  # Readers need one part to learn the columns from.
            paths.append(part_name(0))
            folder.receive([folder.staging.put(paths[0], [parquet_bytes(columns.empty())])])
        folder.publish(dict.fromkeys(paths, uuid.uuid4().hex))
    warn_of_unseen(run, unseen)
    return Predictions(result, Table.stack(kept))
