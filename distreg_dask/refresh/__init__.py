"""One unattended run: take in what has arrived, embed, check, fit, serve, predict and tidy up.

Each step first looks whether it has anything to do, so a run with nothing new starts no cluster.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace

from distreg_dask.config import Config
from distreg_dask.pipeline.embed.update import EmbedResult
from distreg_dask.pipeline.fit.driver import FitResult
from distreg_dask.pipeline.ingest.add_remove import AddResult
from distreg_dask.refresh.arrivals import Skipped, take_in
from distreg_dask.refresh.candidates import Candidate
from distreg_dask.refresh.checks import Review
from distreg_dask.refresh.decisions import Decision, accept, reject
from distreg_dask.refresh.embedding import embed_arrivals
from distreg_dask.refresh.gate import check_and_serve
from distreg_dask.refresh.predictions import Scoring, score_awaiting
from distreg_dask.refresh.recording import Recorder, figures_of
from distreg_dask.refresh.skipping import record_skipped, skipping_breaches
from distreg_dask.refresh.tidying import tidy
from distreg_dask.workspace import Workspace

__all__ = ["Candidate", "Decision", "Refresh", "Review", "Scoring", "accept", "refresh", "reject"]


@dataclass(frozen=True)
class Refresh:
    """What one run did.

    Attributes
    ----------
    fit : None if a breach came before it, or if there are too few labels as yet
    skipped_files : the ``file`` and the ``error`` of each that is present and cannot be used
    review : how the model that was in service does on what has come since it was fitted
    breaches : a sentence for each limit of ``[checks]`` that was passed
    predict : None if there is no output, no model or nothing to score
    model : the number of the model in service afterwards, if there is one
    candidate : how the new model compares with the one that was in service, if a limit asks for it
    run : the run's number in the study's history, unless there is no study as yet
    embed : None if the run was not asked to embed, or if no bag can be embedded as yet
    """

    add: AddResult
    fit: FitResult | None = None
    skipped_files: Skipped = field(default_factory=list)
    review: Review | None = None
    breaches: list[str] = field(default_factory=list)
    predict: Scoring | None = None
    model: int | None = None
    candidate: Candidate | None = None
    run: int | None = None
    embed: EmbedResult | None = None


def refresh(workspace: Workspace, config: Config, only_embed: bool = False) -> Refresh:
    """Bring a study and its outputs up to date. A breach is reported, and not raised.

    With `only_embed`, or a config that asks for no more, nothing is fitted or predicted.
    """
    only_embed = only_embed or config.only_embeds
    with workspace.hold() if workspace.exists() else nullcontext(workspace) as held:
        return _refresh(held, config, only_embed)


def _refresh(workspace: Workspace, config: Config, only_embed: bool) -> Refresh:
    recorder = Recorder(workspace)
    with recorder.recording():
        added, skipped = take_in(workspace, config)
        recorder.note_arrivals(added)
        result = Refresh(added, skipped_files=skipped, run=recorder.entry.run or None)
        if not workspace.exists():
            return replace(result, breaches=skipping_breaches(workspace, config.checks, skipped))

        if only_embed or config.embed is not None:
            embedded = embed_arrivals(workspace, config)
            result = replace(result, embed=embedded)
            recorder.note(output=embedded.output if embedded and embedded.written else None)

        may_fit = not (only_embed or skipping_breaches(workspace, config.checks, skipped))
        result = replace(result, **vars(check_and_serve(workspace, config, may_fit)))
        recorder.note(
            review=result.review and figures_of(result.review),
            candidate=result.candidate and asdict(result.candidate),
            breaches=result.breaches,
            fitted=result.fit.model if result.fit and result.fit.created else None,
        )

        may_score = result.model and not only_embed
        scoring = score_awaiting(workspace, config, recorder.entry) if may_score else None
        skipped = [*skipped, *(scoring.skipped_files if scoring else [])]
        breaches = [*skipping_breaches(workspace, config.checks, skipped), *result.breaches]
        record_skipped(workspace, config.checks, skipped)
        recorder.note(
            n_skipped_files=len(skipped),
            breaches=breaches,
            output=scoring.output if scoring and scoring.written else recorder.entry.output,
        )
        tidy(workspace, config)
        return replace(result, predict=scoring, skipped_files=skipped, breaches=breaches)
