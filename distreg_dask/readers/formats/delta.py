"""Delta tables, whose log says which rows of which Parquet files are live."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.filesystems import is_local
from distreg_dask.readers.formats.context import ReadContext
from distreg_dask.readers.formats.frames import number_rows
from distreg_dask.readers.formats.parquet import calendar_keys
from distreg_dask.readers.table import RowBatch, SourceTable, column_names, index_columns
from distreg_dask.readers.vectors import list_columns

_NESTED_CELLS = 1024  # A guess at the values in a list, whose length the log does not give.
# deltalake has no types for a store's errors, so only their texts tell them apart.
_DENIED = re.compile(
    "lacked the necessary privileges|lacked valid authentication|while loading credentials"
)
_OUTAGE = re.compile(r"after \d+ retries|error sending request|status code: (5\d\d|408|429)")


def open_delta(context: ReadContext) -> SourceTable:
    """Open the latest version of a Delta table."""
    deltalake = context.import_extra("deltalake", "delta")
    with _store_errors(context):
        table = deltalake.DeltaTable(_address(context), storage_options=_storage_options(context))
    schema = pa.schema(table.schema().to_arrow())
    names = column_names(schema.names)

    def read(columns: Sequence[str]) -> Iterator[RowBatch]:
        wanted = set(columns)
        fields = [field for field, name in zip(schema, names, strict=True) if name in wanted]
        cells = sum(_NESTED_CELLS if pa.types.is_nested(field.type) else 1 for field in fields)
        # With several partitions, as in DeltaTable.scan, the order of the rows varies between runs.
        settings = {"target_partitions": 1, "batch_size": (step := limits.batch_rows(cells))}
        engine = deltalake.QueryBuilder(
            {f"datafusion.execution.{key}": str(value) for key, value in settings.items()}
        )
        quoted = ", ".join('"' + field.name.replace('"', '""') + '"' for field in fields)
        with _store_errors(context):
            rows = engine.register("points", table).execute(f"select {quoted} from points")
            yield from number_rows(_joined(pa.RecordBatchReader.from_stream(rows), step // 2))

    return SourceTable(
        context.display_name,
        names,
        read,
        non_features=index_columns(names) + calendar_keys(table.metadata().partition_columns),
        lists=list_columns(schema),
    )


def _address(context: ReadContext) -> str:
    """Return where deltalake can find the table. It always takes ``%20`` for a space."""
    name, is_on_disk = context.source.name, is_local(context.source.filesystem)
    if not re.search("%[0-9a-fA-F]{2}", os.path.realpath(name) if is_on_disk else name):
        return name
    if not is_on_disk:
        raise InputError(
            f"{context.display_name} is a Delta table with % in its path, which deltalake cannot "
            "open. Copy it to a path without one."
        )
    links = context.resources.enter_context(TemporaryDirectory())
    for entry in Path(name).iterdir():  # A link to the folder itself would be resolved.
        Path(links, entry.name).symlink_to(entry)
    return links


def _storage_options(context: ReadContext) -> dict[str, str] | None:
    """Point deltalake at the S3 server that the environment names, on which the table was listed.

    Unlike fsspec, it must be told that a server's address may begin with ``http://``.
    """
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not (endpoint and context.source.name.startswith(("s3://", "s3a://"))):
        return None
    if not endpoint.lower().startswith("http://"):
        return {"AWS_ENDPOINT_URL": endpoint}
    if os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("0", "false", "no", "n", "off"):
        raise InputError(
            f"{context.display_name} is a Delta table on a server with no TLS, which "
            "AWS_ALLOW_HTTP forbids. Unset it, or give the server's https:// address."
        )
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}


@contextmanager
def _store_errors(context: ReadContext) -> Iterator[None]:
    """Keep a store's refusal or failure from being taken for damage to the table."""
    try:
        yield
    except Exception as error:
        if is_local(context.source.filesystem):
            raise
        if _DENIED.search(str(error)):
            raise InputError(
                f"{context.display_name} is a Delta table to which deltalake has no access. It "
                "does not use fsspec's settings: put credentials that may read the table in the "
                "environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        if _OUTAGE.search(str(error)):
            raise ConnectionError(
                f"{context.display_name} could not be fetched (its store failed to answer)"
            ) from None
        raise


def _joined(batches: Iterable[Any], least: int) -> Iterator[Any]:
    """Join the batches of small files, since the columns' kinds are inferred from the first."""
    waiting, rows = [], 0
    for batch in batches:
        waiting.append(batch)
        if (rows := rows + len(batch)) >= least:
            yield pa.concat_batches(waiting)
            waiting, rows = [], 0
    if waiting:
        yield pa.concat_batches(waiting)
