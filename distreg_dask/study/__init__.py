"""`Study`: the Python counterpart of the commands, for bags and models kept in a folder or URL."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from distreg_dask.output import PathOrUrl
from distreg_dask.pipeline.predict.resident import ResidentModel
from distreg_dask.runtime.monitor import Monitor
from distreg_dask.settings import ComputeSettings
from distreg_dask.study.analysis import AnalysisMethods
from distreg_dask.study.data import DataMethods
from distreg_dask.study.exports import ExportMethods
from distreg_dask.study.fitting import FittingMethods
from distreg_dask.study.operations import OperationMethods
from distreg_dask.study.predicting import PredictingMethods
from distreg_dask.workspace import Workspace

if TYPE_CHECKING:
    from distreg_dask.config import Config


class Study(
    DataMethods, FittingMethods, PredictingMethods, AnalysisMethods, ExportMethods, OperationMethods
):
    """Bags on disk or in an object store, and the models fitted to them.

    The first `add` creates the study. Every method can be interrupted and called again, and then
    does only the work that is missing. Use a ``with`` block, or call `close`, to stop a cluster
    that the study started.

    Parameters
    ----------
    location : str or path
        A folder, or a URL such as ``s3://bucket/study``.
    workers : int, optional
        The number of processes of a local Dask cluster; 0 works in this process. By default, small
        jobs run in this process and large ones start a cluster.
    scheduler : str, optional
        The address of a running Dask scheduler, to use instead of a local cluster.
    client : distributed.Client, optional
        A client of a running cluster, to use instead. The study leaves it open.
    memory : int or str, optional
        The memory budget of each worker, in bytes or as text such as ``"4GB"``.
    dashboard : bool, default False
        Work on a cluster, and pass a link to its dashboard to `progress`, which is then True
        unless it is a `Monitor`. A local cluster serves the dashboard on loopback.
    progress : bool or Monitor, default False
        True draws progress bars on stderr. A `Monitor` receives the progress instead.

    Examples
    --------
    >>> from distreg_dask import Study
    >>> with Study("study") as study:
    ...     _ = study.simulate("modes", bags=20, points=20)
    ...     _ = study.fit("sliced")
    ...     predictions = study.predict()
    >>> len(predictions)
    20
    """

    def __init__(
        self,
        location: PathOrUrl,
        workers: int | None = None,
        *,
        scheduler: str | None = None,
        client: Any = None,
        memory: int | str | None = None,
        dashboard: bool = False,
        progress: bool | Monitor = False,
    ) -> None:
        where = {"workers": workers, "scheduler": scheduler, "memory": memory}
        compute = ComputeSettings.of("compute", {**where, "dashboard": dashboard})
        if progress is True or (dashboard and not progress):
            from distreg_dask.runtime.progress import ConsoleMonitor

            progress = ConsoleMonitor()
        self._workspace = Workspace(location, compute, client, progress or Monitor())
        self._resident = ResidentModel(self._workspace.store, self._workspace.open_in_process)

    @classmethod
    def from_config(
        cls, config: Config, location: PathOrUrl | None = None, *, progress: bool | Monitor = False
    ) -> Self:
        """Open a study that does its work where a config's ``[compute]`` section says.

        Parameters
        ----------
        config : Config
            A loaded config file.
        location : str or path, optional
            The study's folder or URL. By default, the config's ``data.study``.
        progress : bool or Monitor, default False
            As for `Study`.

        Returns
        -------
        Study

        Examples
        --------
        >>> from distreg_dask.config import Config
        >>> config = Config.load(None, {"data": {"study": "cells"}, "compute": {"workers": 0}})
        >>> Study.from_config(config).location.endswith("cells")
        True
        """
        compute = config.settings.compute
        return cls(
            config.study if location is None else location,
            compute.workers,
            scheduler=compute.scheduler,
            memory=compute.memory,
            dashboard=compute.dashboard,
            progress=progress,
        )

    @property
    def location(self) -> str:
        """The study's absolute path, or its URL."""
        return self._workspace.store.files.root

    def close(self) -> None:
        """Stop any cluster that the study started. The study can still be used afterwards.

        Examples
        --------
        >>> study = Study("study")
        >>> study.close()
        """
        self._workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Study({self.location!r})"
