"""A table of a study's bags."""

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.table import Table
from distreg_dask.readers.events.ids import split_ids
from distreg_dask.readers.events.times import as_datetimes


def list_bags(catalog: Catalog) -> Table:
    """Return a row for each bag, as `Study.bags` describes it."""
    roles, fields = catalog.roles, catalog.fields
    if roles.time:
        fields[roles.time] = as_datetimes(fields[roles.time])
    names = Table({roles.bag: catalog.ids.astype(object)} | split_ids(catalog.ids, roles.id_parts))
    ours = {"n_points": catalog.bags["size"], "waiting": catalog.waiting}
    size, waiting = ({f"{n}_" if n in {*names, *fields} else n: c} for n, c in ours.items())
    others = {f"{n}_" if n == roles.bag else n: column for n, column in fields.items()}
    return Table(names | size | others | waiting)
