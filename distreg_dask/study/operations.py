"""The methods of `Study` for scheduled runs and upkeep."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from distreg_dask.artifacts import history
from distreg_dask.artifacts.history import History
from distreg_dask.artifacts.keys import FOLDERS
from distreg_dask.errors import InputError
from distreg_dask.keywords import (
    flatten,
)
from distreg_dask.output import PathOrUrl
from distreg_dask.study.base import StudyBase
from distreg_dask.upkeep.status import Status, status

if TYPE_CHECKING:
    from distreg_dask.config import Config
    from distreg_dask.refresh import Decision, Refresh
    from distreg_dask.upkeep import Collection, Verification


class OperationMethods(StudyBase):
    """The part of `Study` for scheduled runs and upkeep."""

    def refresh(self, config: Config | PathOrUrl, *, only_embed: bool = False) -> Refresh:
        """Add new files, check, fit and predict, as ``distreg run`` does but without Prefect.

        Parameters
        ----------
        config : Config, str or path
            A loaded config, or the path of a config file.
        only_embed : bool, default False
            Add and embed, as the ``embed`` flow does, but neither fit nor predict.

        Returns
        -------
        Refresh
            What each step did. A breached check is listed in ``breaches``, and is not raised.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> Study("study").refresh("config.toml").add.added
        1
        """
        from distreg_dask.config import Config
        from distreg_dask.refresh import refresh

        loaded = config if isinstance(config, Config) else Config.load(config)
        return refresh(self._workspace, loaded, only_embed)

    def accept(self, *, append: bool = False) -> Decision:
        """Accept the breaches that the last scheduled run found.

        A held model enters service, the deliveries in breach are no longer checked, and the next
        run takes in the files that were held. What has changed since that run is still checked.

        Parameters
        ----------
        append : bool
            Add the rows of the held files to those that they may repeat, and replace none.

        Returns
        -------
        Decision
            The ``breaches`` that were settled, their ``files``, and the ``model`` in service.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.accept().changed
        False
        """
        from distreg_dask.refresh import accept

        return accept(self._workspace, append)

    def reject(self, *files: PathOrUrl | Iterable[PathOrUrl]) -> Decision:
        """Withdraw the deliveries that are in breach, and restore what they displaced.

        A held model never enters service. Later runs do not take the same content in again.

        Parameters
        ----------
        *files : str, path, or list of those
            Withdraw the latest delivery under each of these names instead, in breach or not.

        Returns
        -------
        Decision
            The ``files`` that were withdrawn, and in ``add`` what that did to the bags.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> _ = Study("study").refresh("config.toml")
        >>> Study("study").reject("bags.csv").add.removed
        1
        """
        from distreg_dask.refresh import reject

        return reject(self._workspace, [os.fspath(name) for name in flatten(files)])

    def history(self, last: int | None = None) -> History:
        """Return the record of the scheduled runs, and of each `accept` and `reject`.

        Parameters
        ----------
        last : int, optional
            Return only this many of the newest entries.

        Returns
        -------
        History
            Its ``runs``, oldest first, say what came in, the scores, the breaches and the model.

        Examples
        --------
        >>> from pathlib import Path
        >>> _ = Path("bags.csv").write_text("bag,x,y\\na,0.5,1\\na,1.5,1\\n")
        >>> _ = Path("config.toml").write_text('[data]\\nfiles = "*.csv"\\ntarget = "y"')
        >>> _ = Study("study").refresh("config.toml")
        >>> [(entry.run, entry.outcome, entry.n_bags) for entry in Study("study").history().runs]
        [(1, 'ok', 1)]
        """
        if last is not None and last < 1:
            raise InputError(f"--last is {last}, but should be at least 1.")
        with self._workspace.open_in_process() as run:
            return history.read(run.store, last)

    def verify(self) -> Verification:
        """Check every stored byte against its checksum.

        Returns
        -------
        Verification
            Whether the study is ``ok``, and each ``damaged`` object with its remedy.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.verify().ok
        True
        """
        from distreg_dask.upkeep import verify

        return verify(self._workspace)

    def gc(self, keep: int = 3, *, dry_run: bool = False) -> Collection:
        """Compact the study, and delete what its kept models do not need.

        Parameters
        ----------
        keep : int, default 3
            How many of the newest models to keep, besides those in service or held.
        dry_run : bool, default False
            Report what would be freed, but change nothing.

        Returns
        -------
        Collection
            What was kept and freed. If the study is in use, nothing is freed and ``busy`` says so.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.gc(keep=1).kept_models
        [1]
        """
        from distreg_dask.upkeep import collect

        return collect(self._workspace, keep, dry_run)

    def pin(self, model: int | None) -> None:
        """Keep one model in service, whatever is fitted later.

        Parameters
        ----------
        model : int or None
            The model's number, or None to unpin, which lets later models into service.

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> _ = study.fit("sliced")
        >>> study.pin(1)
        >>> study.status().pinned
        1
        """
        from distreg_dask.upkeep import pin

        pin(self._workspace, model)

    def status(self) -> Status:
        """Summarise the study's bags, versions, models and disk use.

        Returns
        -------
        Status

        Examples
        --------
        >>> study = Study("study")
        >>> _ = study.simulate("modes", bags=20, points=20)
        >>> study.status().n_points
        400
        """
        with self._workspace.open_in_process():
            return status(self._workspace.store, FOLDERS)
