"""A study's deployments, which are named after it so that one server can run many studies."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, cast
from uuid import UUID

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from distreg_dask.config import Config
from distreg_dask.errors import InputError
from distreg_flows.environment import require_absolute
from distreg_flows.flows import embed, refresh, score
from distreg_flows.naming import study_slug

# A refresh that overlaps another is dropped, since the next one will find the same files. A batch
# to score has files of its own, so it waits its turn.
_DROP_NEW = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
_QUEUE = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE)


def register(config: str, work_pool: str, scheduler: str | None = None, **schedule: Any) -> None:
    """Register a study's deployments with a work pool, and start its first run.

    This is a step of ``deploy/prefect.yaml``. `schedule` is as for Prefect's ``Flow.serve``, such
    as ``interval=3600`` or ``cron="0 4 * * *"``.
    """
    require_absolute("config", config)
    _move_shared_schedule(config)
    _start(_deployments(config, scheduler, schedule), work_pool)


def serve(configs: Sequence[str], scheduler: str | None = None, **schedule: Any) -> None:
    """Run each study now and on a `schedule`, with no work pool, until this process is stopped."""
    if not get_current_settings().api.url:
        raise InputError(
            "A schedule needs a Prefect server. Start one with `prefect server start`, and set "
            "PREFECT_API_URL."
        )
    for config in configs:
        Config.load(config)  # The runs happen on this machine, so the config must be here.
    studies = [_deployments(os.path.abspath(config), scheduler, schedule) for config in configs]
    for deployments in studies:
        _start(deployments, work_pool=None)
    prefect.serve(*(deployment for deployments in studies for deployment in deployments))


def _deployments(
    config: str, scheduler: str | None, schedule: dict[str, Any]
) -> list[RunnerDeployment]:
    """Return a study's deployments, of which the first has the schedule.

    That is `embed` if the config asks for no model, and otherwise `refresh`.
    """
    # A config that only the worker's machine can read has nothing but its path to go by.
    loaded = Config.load(config) if os.path.exists(config) else None
    name = study_slug(loaded.study if loaded else config)
    scheduled, other = (embed, refresh) if loaded and loaded.only_embeds else (refresh, embed)
    common: dict[str, Any] = {
        "name": name,
        "parameters": {"config": config, "scheduler": scheduler or None},
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }
    return [
        RunnerDeployment.from_flow(scheduled, concurrency_limit=_DROP_NEW, **common, **schedule),
        RunnerDeployment.from_flow(other, concurrency_limit=_DROP_NEW, **common),
        RunnerDeployment.from_flow(score, concurrency_limit=_QUEUE, **common),
    ]


def _start(deployments: list[RunnerDeployment], work_pool: str | None) -> None:
    """Register a study's deployments, and run the first now instead of after a whole interval."""
    first, second, _ = (cast(UUID, each.apply(work_pool_name=work_pool)) for each in deployments)
    with prefect.get_client(sync_client=True) as client:
        # The second had the schedule if the config has since gained or lost its target.
        for entry in client.read_deployment(second).schedules:
            client.delete_deployment_schedule(second, entry.id)
        client.create_flow_run_from_deployment(first)


def _move_shared_schedule(config: str) -> None:
    """Give a schedule on the deployment called ``refresh`` to the study that it runs.

    Earlier releases scheduled a study under that name, which is about to pass to `config`.
    """
    with prefect.get_client(sync_client=True) as client:
        try:
            shared = client.read_deployment_by_name(f"{refresh.name}/refresh")
        except ObjectNotFound:
            return
        active = [entry.schedule for entry in shared.schedules if entry.active]
        owner, scheduler = (shared.parameters.get(key) for key in ("config", "scheduler"))
        if active and not shared.paused and owner not in (None, config):
            _start(
                _deployments(str(owner), scheduler, {"schedules": active}), shared.work_pool_name
            )
        for entry in shared.schedules:
            client.delete_deployment_schedule(shared.id, entry.id)
