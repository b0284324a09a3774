"""The commands that embed bags, and fit and use models."""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from distreg_dask.cli.flags import (
    ComputeFlags,
    EmbeddingFlags,
    JsonFlag,
    ModelFlags,
    OutputFlag,
    ReadingFlags,
    has_table_suffix,
    open_from_config,
    require_study_or_model,
)
from distreg_dask.cli.show import show
from distreg_dask.errors import InputError
from distreg_dask.readers.options import ReadOptions
from distreg_dask.summaries import (
    describe_embedding,
    describe_fit,
    describe_plan,
    describe_predictions,
)

if TYPE_CHECKING:
    from distreg_dask.settings import Settings


def embed(
    study: str,
    /,
    *,
    output: Annotated[str | None, Parameter(name=["--output", "-o"], metavar="PATH")] = None,
    embedding_flags: Annotated[
        EmbeddingFlags, Parameter(name="*", group="Embedding")
    ] = EmbeddingFlags(),
    like: int | None = None,
    retune: bool = False,
    forget: bool = False,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Keep the bags' embeddings up to date, with no labels and no model.

    Parameters
    ----------
    study
        The study's folder or URL.
    output
        Write the vectors and ids to a .zarr store, a folder of Parquet parts such as vectors/, or
        one .parquet or .csv file. By default, to the config's embed.output, if it has one.
    like
        Reuse the settings that this model was asked for. Other flags override them.
    retune
        Fit the encoder again, to today's bags. Earlier vectors are then no longer comparable.
    forget
        Embed nothing, and let `distreg gc` free the encoder and embeddings of these settings.
    """
    flags = ModelFlags(**vars(embedding_flags))
    config = flags.load_config(compute, _settings_like(study, like, compute))
    if forget and (output or retune):
        raise InputError("--forget embeds nothing. Give it neither -o nor --retune.")
    with open_from_config(study, config) as opened:
        if forget:
            found = opened.forget_embeddings(config.settings)
            line = "`distreg gc` may now free them." if found else "These settings have none."
            show({"forgotten": found}, [f"Forgetting the embeddings: {line}"], json)
            return
        output = output or (config.embed.output if config.embed else None)
        result = opened.embed(config.settings, output=output, retune=retune)
    show(result, describe_embedding(result), json)


def fit(
    study: str,
    /,
    *,
    model_flags: ModelFlags = ModelFlags(),
    like: int | None = None,
    retune: bool = False,
    dry_run: bool = False,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Fit a model, reusing the work of earlier fits.

    Parameters
    ----------
    study
        The study's folder or URL.
    like
        Reuse the settings that this model was asked for. Other flags override them.
    retune
        Choose the automatic settings again, instead of keeping those of earlier fits.
    dry_run
        Print the memory, disk and rough time of each stage, and fit nothing.
    """
    config = model_flags.load_config(compute, _settings_like(study, like, compute))
    with open_from_config(study, config) as opened:
        if dry_run:
            plan = opened.plan(config.settings, retune=retune)
            show(plan, describe_plan(plan), json)
        else:
            result = opened.fit(config.settings, retune=retune)
            show(result, describe_fit(result), json)


def _settings_like(study: str, model: int | None, compute: ComputeFlags) -> "Settings | None":
    if model is None:
        return None
    with compute.open_study(study) as opened:
        return opened.settings(model)


def predict(
    study_or_model: str,
    /,
    *files: str,
    output: OutputFlag,
    unlabelled: bool = False,
    model: int | None = None,
    interval: float | None = None,
    by: tuple[str, ...] = (),
    additive: bool = False,
    per_group: bool = False,
    reading: ReadingFlags = ReadOptions(),
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Predict the bags in some files, or the bags of the study.

    Parameters
    ----------
    study_or_model
        A study, or a model file from `distreg export`.
    files
        Files with the same columns as the training files. Without any, the study's bags are used.
    output
        The .csv or .parquet file to write, or a folder such as predictions/, which the workers fill
        with Parquet parts.
    unlabelled
        Predict only those bags of the study that have no label.
    model
        The number of the model to use. By default the one in service.
    interval
        Add conformal intervals at this level, such as 0.9.
    by
        Predict each subgroup of each bag, by the values of this column. Repeat it for several.
    additive
        Predict the subgroups with a model of individuals, so that they average to their bag.
    per_group
        Give one prediction for each group, such as a patient, from the mean of its bags'.
    """
    from distreg_dask.pipeline.predict.driver import predict_with_file
    from distreg_dask.pipeline.predict.model_file import is_model_file
    from distreg_dask.runtime.progress import ConsoleMonitor

    require_study_or_model("predict", study_or_model, output)
    options = {"output": output, "unlabelled": unlabelled, "model": model, **vars(reading)}
    options |= {"interval": interval, "by": by, "additive": additive, "per_group": per_group}
    if is_model_file(study_or_model):
        result = predict_with_file(
            study_or_model, files, ConsoleMonitor(), vars(compute), keep_table=False, **options
        ).result
    else:
        with compute.open_study(study_or_model) as study:
            result = study.write_predictions(files, **options)
    show(result, describe_predictions(result, by), json)


def export(
    study: str,
    /,
    *,
    output: OutputFlag,
    embeddings: bool = False,
    model: int | None = None,
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Write a model, or the bags' embeddings, as one file.

    Parameters
    ----------
    study
        The study's folder or URL.
    output
        The file to write, such as model.zip.
    embeddings
        Write every bag's vector as a .csv or .parquet table, instead of the model.
    model
        The number of the model to use. By default the one in service.
    """
    if has_table_suffix(output) and not embeddings:
        raise InputError(
            f"{output} names a table, and a model file is a zip archive. Name it model.zip, or add "
            "--embeddings for a table of the bags' vectors."
        )
    with compute.open_study(study) as opened:
        number = opened.export(output, model=model, embeddings=embeddings)
    what = f"the embeddings of model {number}" if embeddings else f"model {number}"
    show({"output": output, "model": number}, [f"Wrote {what} to {output}."], json)
