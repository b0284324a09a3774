"""The methods of `Study` for adding, removing and listing bags."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

from distreg_dask.artifacts import catalogs
from distreg_dask.errors import InputError
from distreg_dask.keywords import (
    ReadKeywords,
    flatten,
    lists_read_options,
)
from distreg_dask.pipeline.ingest import add_remove
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.pipeline.ingest.change_plan import Mode
from distreg_dask.pipeline.ingest.simulate import Simulation, into_study
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.study.base import StudyBase
from distreg_dask.upkeep.listing import list_bags

if TYPE_CHECKING:
    import pandas as pd


class DataMethods(StudyBase):
    """The part of `Study` for adding, removing and listing bags."""

    @lists_read_options
    def add(
        self,
        *files: Any,
        replace: bool = False,
        append: bool = False,
        link: bool = False,
        dry_run: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> AddResult:
        """Add points, labels or both. Adding the same rows again changes nothing.

        If the study has a cluster, its workers read the files. Data in memory is read here.

        Parameters
        ----------
        *files : str, path, data frame, AnnData or Bags
            Files, folders, glob patterns or URLs, or data in memory. A table has a row per point.
        replace : bool, default False
            If the study already has a bag, replace its points with these.
        append : bool, default False
            If the study already has a bag, add these points to it.
        link : bool, default False
            Use Zarr stores where they lie, and copy no points. Adding one again reads only its
            new and changed chunks.
        dry_run : bool, default False
            Check the input and count the changes, but write nothing.
        **options
            How to read the input; `distreg_dask.readers.ReadOptions` describes each option. The
            usual ones are ``bag``, the column of the bags' ids, ``target``, the column to predict,
            and ``targets``, a separate table of labels with a row per bag.

        Returns
        -------
        AddResult
            How many bags were ``added``, ``replaced``, ``unchanged`` and so on.

        Examples
        --------
        >>> import pandas as pd
        >>> table = pd.DataFrame({"patient": ["a", "a", "b"], "x": [0.1, 0.4, 2.0], "y": [1, 1, 3]})
        >>> Study("study").add(table, bag="patient", target="y").added
        2
        """
        if replace and append:
            raise InputError("Give --replace or --append, not both.")
        if link and append:
            raise InputError("Give --link or --append, since a linked bag lies whole in one store.")
        reading = ReadOptions.of(**options)
        sources = expand(flatten(files))
        rules = (reading.group, reading.bag_weight, reading.time, reading.min_points)
        has_rules = any(rules) or reading.close_after is not None
        if not (sources or has_rules) and reading.targets is None:
            raise InputError("There is nothing to add. Give files of points, or --targets.")
        mode: Mode = "replace" if replace else "append" if append else "add"
        with self._workspace.open_for_ingest(dry_run) as (run, prepare):
            return run.stage(
                "add", partial(add_remove.add, run, sources, reading, mode, dry_run, prepare, link)
            )

    def remove(
        self, *ids: str | Iterable[str], before: str | date | None = None, missing_ok: bool = False
    ) -> AddResult:
        """Remove bags from the study. Models that were fitted on them still predict.

        Parameters
        ----------
        *ids : str or list of str
            The ids of the bags.
        before : str, date or datetime, optional
            Remove the bags that were over by this time, such as ``"2024-03-31"``.
        missing_ok : bool, default False
            Pass over an id that the study does not have, instead of removing nothing.

        Returns
        -------
        AddResult
            How many bags were ``removed``, and the ``n_bags`` that are left.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.remove("0", "1").n_bags
        18
        """
        self._workspace.require_study()
        with self._workspace.open_for_ingest() as (run, _):
            return add_remove.remove(run, [str(name) for name in flatten(ids)], before, missing_ok)

    def bags(self) -> pd.DataFrame:
        """List the study's bags.

        Returns
        -------
        pandas.DataFrame
            A row for each bag: its id and any parts of that, ``n_points``, its targets, covariates,
            group, weight, time and other kept values, and whether it is ``waiting`` for its window
            to close or for more points.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> list(study.bags().columns)
        ['bag', 'n_points', 'y', 'waiting']
        """
        import pandas as pd

        with self._workspace.open_in_process() as run:
            return pd.DataFrame(list_bags(catalogs.load(run.store)))

    def simulate(
        self,
        name: Literal["modes", "entropy"],
        bags: int,
        points: int,
        dim: int = 2,
        max_modes: int = 2,
        seed: int = 0,
    ) -> AddResult:
        """Fill a new study with simulated bags, whose target is called ``y``.

        Parameters
        ----------
        name : {"modes", "entropy"}
            What the label is: the number of modes of a Gaussian mixture, or the entropy of the
            first coordinate of a rotated Gaussian.
        bags, points : int
            The number of bags, and the number of points in each.
        dim, max_modes : int, default 2
            For ``"modes"``, the points' dimension and the largest number of mixture components.
        seed : int, default 0
            The random seed of the simulation.

        Returns
        -------
        AddResult

        Examples
        --------
        >>> Study("study").simulate("modes", bags=20, points=20).n_bags
        20
        """
        simulation = Simulation(name, bags, points, dim, max_modes, seed)
        self._workspace.create()
        with self._workspace.open_for_writing((0, bags * points * dim)) as run:
            return into_study(run, simulation)
