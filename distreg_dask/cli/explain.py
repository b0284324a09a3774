"""The command that explains predictions."""

from distreg_dask.cli.flags import (
    ComputeFlags,
    JsonFlag,
    OutputFlag,
    ReadingFlags,
    require_study_or_model,
)
from distreg_dask.cli.show import show
from distreg_dask.errors import InputError
from distreg_dask.readers.options import ReadOptions
from distreg_dask.summaries import describe_explanation


def explain(
    study_or_model: str,
    /,
    *files: str,
    output: OutputFlag,
    by: tuple[str, ...] = (),
    model: int | None = None,
    folds: int | None = None,
    reading: ReadingFlags = ReadOptions(),
    compute: ComputeFlags = ComputeFlags(),
    json: JsonFlag = False,
) -> None:
    """Say which points drive the predictions.

    Parameters
    ----------
    study_or_model
        A study, or a model file from `distreg export`.
    files
        Files with the same columns as the training files. Without any, the study's bags are used.
    output
        The .csv or .parquet file, or the folder, that gets each point's influence. For one .h5ad
        file, it may be a new .h5ad, which gets them in its obs.
    by
        Sum the influences over the values of this column instead. Repeat it for several.
    model
        The number of the model to use. By default the one in service.
    folds
        Test the populations by fitting again in this many folds. By default 5 for the study's own
        bags, and 0 for files.
    """
    from distreg_dask.analysis.stability import explain_with_populations
    from distreg_dask.pipeline.explain.driver import explain_request
    from distreg_dask.pipeline.predict.driver import file_predictor
    from distreg_dask.pipeline.predict.model_file import is_model_file
    from distreg_dask.runtime.progress import ConsoleMonitor
    from distreg_dask.settings import ComputeSettings

    require_study_or_model("explain", study_or_model, output)
    if not is_model_file(study_or_model):
        with compute.open_study(study_or_model) as study:
            asked = {"by": by, "model": model, "folds": folds, **vars(reading)}
            result = study.write_explanation(files, output=output, **asked)
    elif model is not None or folds or not files:
        raise InputError(
            "A model file holds one model, and no bags to explain or to fit again. Give it files, "
            "and neither --model nor --folds."
        )
    else:
        request = explain_request(files, by, output, False, **vars(reading))
        settings = ComputeSettings.of("compute", vars(compute))
        with file_predictor(study_or_model, ConsoleMonitor(), settings) as predictor:
            result = explain_with_populations(predictor, request, folds)
    show(result, describe_explanation(result, by), json)
