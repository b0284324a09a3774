"""The commands that fit and use models."""

from distreg_dask.cli.flags import (
    Compute,
    Fitting,
    Json,
    Output,
    Reading,
    names_a_table,
    open_configured,
)
from distreg_dask.cli.show import describe_fit, describe_plan, show
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.readers.options import ReadOptions


def fit(
    study: str,
    /,
    *,
    fitting: Fitting = Fitting(),
    retune: bool = False,
    dry_run: bool = False,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Fit a model, doing only what no earlier run has done.

    Parameters
    ----------
    study
        A folder or URL.
    retune
        Make again the choices that earlier fits froze.
    dry_run
        Print the memory, disk and rough time of each stage, and fit nothing.
    """
    config = fitting.load(compute)
    with open_configured(study, config) as opened:
        if dry_run:
            plan = opened.plan(config.settings, retune=retune)
            show(plan, describe_plan(plan), json)
        else:
            result = opened.fit(config.settings, retune=retune)
            show(result, describe_fit(result), json)


def predict(
    study_or_model: str,
    /,
    *files: str,
    output: Output,
    unlabelled: bool = False,
    model: int | None = None,
    interval: float | None = None,
    by: str | None = None,
    reading: Reading = ReadOptions(),
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Predict the bags in some files, or a study's own.

    Parameters
    ----------
    study_or_model
        A study, or a model file from `distreg export`.
    files
        The bags to predict, with the columns that the study's files had.
    output
        The .csv or .parquet file to write.
    unlabelled
        Of the study's own bags, only those that have no target.
    model
        A model's number. By default the pinned one, or else the newest.
    interval
        Add conformal intervals at this level, such as 0.9.
    by
        Predict each subgroup of each bag, by the values of this column.
    """
    from distreg_dask.pipeline.predict.frames import is_model_file, predict_with_file
    from distreg_dask.runtime.progress import ConsoleMonitor

    if names_a_table(study_or_model):
        raise InputError(
            f"{study_or_model} is not a distreg model or study. Name one before the files, as in "
            f"`distreg predict my-study {study_or_model} -o {output}`."
        )
    asked = {"interval": interval, "by": by, "output": output, **vars(reading)}
    if not is_model_file(study_or_model):
        with compute.open(study_or_model) as study:
            frame = study.predict(files, unlabelled=unlabelled, model=model, **asked)
    elif unlabelled or model is not None or not files:
        raise InputError(
            "A model file holds one model and no bags to predict. Give it files, and neither "
            "--unlabelled nor --model."
        )
    else:
        frame = predict_with_file(study_or_model, files, monitor=ConsoleMonitor(), **asked)

    flagged = frame[frame.iloc[:, -1]].iloc[:, 0].unique().tolist()
    lines = [f"Wrote {counted(len(frame), 'prediction')} to {output}."]
    if flagged:
        what = (
            "have a subgroup that is an extrapolation" if by else "are unlike any seen in training"
        )
        lines.append(f"These bags {what}: {listing(flagged)}.")
    show({"output": output, "n_predictions": len(frame), "n_flagged": len(flagged)}, lines, json)


def export(
    study: str,
    /,
    *,
    output: Output,
    embeddings: bool = False,
    model: int | None = None,
    compute: Compute = Compute(),
    json: Json = False,
) -> None:
    """Write a model, or the bags' embeddings, as one file.

    Parameters
    ----------
    study
        A folder or URL.
    output
        The file to write, such as model.zip.
    embeddings
        Write every bag's vector as a .csv or .parquet table, instead of the model.
    model
        A model's number. By default the pinned one, or else the newest.
    """
    if names_a_table(output) and not embeddings:
        raise InputError(
            f"{output} names a table, and a model file is a zip archive. Name it model.zip, or add "
            "--embeddings for a table of the bags' vectors."
        )
    with compute.open(study) as opened:
        number = opened.export(output, model=model, embeddings=embeddings)
    what = f"the embeddings of model {number}" if embeddings else f"model {number}"
    show({"output": output, "model": number}, [f"Wrote {what} to {output}."], json)
