"""The step of a scheduled run that keeps every bag embedded, and ``embed.output`` up to date."""

from distreg_dask.config import Config
from distreg_dask.pipeline.embed.update import EmbedResult, NothingToEmbed, update_embeddings
from distreg_dask.workspace import Workspace


def embed_arrivals(workspace: Workspace, config: Config) -> EmbedResult | None:
    """Do as ``distreg embed`` does, or return None if no bag can be embedded as yet."""
    settings, output = config.settings.embedding, config.embed.output if config.embed else None

    def work() -> EmbedResult | None:
        with workspace.open_for_ingest() as (run, _):
            try:
                return update_embeddings(run, workspace.executor_for, settings, output)
            except NothingToEmbed as reason:
                run.warn(f"Nothing is embedded as yet. {reason}")
                return None

    return workspace.monitor.stage("embed", work)
