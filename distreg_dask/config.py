"""A TOML config file: where the data is, how to fit it, what to predict, and what to check."""

from __future__ import annotations

import glob
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from distreg_dask.errors import InputError, suggestion
from distreg_dask.output import PathOrUrl, output_kind
from distreg_dask.readers import ReadOptions
from distreg_dask.settings import Count, Duration, Names, Positive, Section, Settings

Sections = dict[str, dict[str, Any]]

_FIT_SECTIONS = tuple(Settings.model_fields)
_SECTIONS = ("data", *_FIT_SECTIONS, "embed", "predict", "checks")
_PATH_KEYS = {
    "data": ("study", "files", "targets"),
    "predict": ("files", "output", "targets"),
    "embed": ("output",),
}
# What `predict.output` may hold in braces, with a regular expression for each one's values.
_PLACEHOLDERS = {"date": r"\d{4}-\d\d-\d\d", "run": r"\d+", "model": r"\d+"}
Proportion = Annotated[float, Field(ge=0, le=1)]


class DataSettings(Section):
    """The keys of ``[data]`` that are not reading options.

    Attributes
    ----------
    study, files
        The study, and the glob patterns of its input files.
    link : bool
        Whether the files are Zarr stores that are used in place, as by ``add --link``.
    keep_models : int
        How many of the newest models a run keeps.
    sync : {"inbox", "mirror"}
        Whether the rows of a deleted file stay in the study, or leave with it.
    lookalikes : {"hold", "add"}
        What to do with a file of common values that seems to repeat another, but may not.
    keep : timedelta, optional
        A run removes the bags that are older than this, counted back from the newest.
    keep_removed : timedelta
        For how long the points and labels that a run has removed or replaced can be restored.
    """

    study: str | None = None
    files: Names = ()
    link: bool = False
    keep_models: Count = 5
    sync: Literal["inbox", "mirror"] = "inbox"
    lookalikes: Literal["hold", "add"] = "hold"
    keep: Annotated[Duration, Field(gt=timedelta(0))] | None = None
    keep_removed: Duration = timedelta(days=7)


class EmbedSettings(Section):
    """The ``[embed]`` section, with which a run embeds every bag, and writes the vectors."""

    output: str | None = None


class PredictSettings(Section):
    """The ``[predict]`` section: what a run predicts. With no `files`, the bags of the study."""

    files: Names = ()
    output: str | None = None
    targets: str | None = None
    unlabelled: bool = False
    model: Count | None = None
    interval: Annotated[float, Field(gt=0, lt=1)] | None = None
    by: str | Names | None = None
    additive: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The names that `by` gives."""
        return (self.by,) if isinstance(self.by, str) else tuple(dict.fromkeys(self.by or ()))

    def output_name(self, **placeholders: object) -> str:
        """Return `output` with its ``{date}``, ``{run}`` and ``{model}`` filled in."""
        name = self.output or ""
        for key, value in placeholders.items():
            name = name.replace(f"{{{key}}}", str(value))
        return name

    def check(self) -> None:
        """Refuse keys that conflict, so that a run does not find out only after its fit."""
        if self.output is not None:
            output_kind(self.output)
        elif self.files or self.unlabelled:
            raise InputError(
                '[predict] has no output. Add one, such as output = "predictions.csv".'
            )
        if self.files and self.unlabelled:
            raise InputError(
                "predict.unlabelled picks among the study's own bags. Leave out predict.files."
            )
        if self.additive and not self.by:
            raise InputError(
                "predict.additive predicts subgroups. Name their column as predict.by."
            )
        if self.by and self.interval is not None:
            raise InputError(
                "There are no intervals for subgroups. Leave out predict.interval or predict.by."
            )


class Checks(Section):
    """The ``[checks]`` section: limits whose breach fails a run and keeps the model in service.

    Attributes
    ----------
    max_skipped_files : int, optional
        How many of the input files that are present may be unreadable.
    max_rmse, min_r2, min_accuracy : float, optional
        Limits on the scores of the model in service, on the labels of each delivery.
    max_unusual : float, optional
        The largest share of a delivery's bags that may be unlike any training bag.
    max_distance : float, optional
        A limit on the median distance from a new bag to its nearest training bag, as a multiple of
        that distance among the training bags.
    max_prediction_shift : float, optional
        How far a new model may move the predictions, in the target's standard deviations.
    max_degradation : float, optional
        A limit on a new model's error over that of the one in service, on held-out bags.
    max_removed : float
        The largest share of the study's bags, or of its points, that one run may remove.
    """

    max_skipped_files: Annotated[int, Field(ge=0)] | None = None
    max_rmse: Positive | None = None
    min_r2: Annotated[float, Field(le=1)] | None = None
    min_accuracy: Proportion | None = None
    max_unusual: Proportion | None = None
    max_distance: Positive | None = None
    max_prediction_shift: Positive | None = None
    max_degradation: Positive | None = None
    max_removed: Proportion = 0.2


@dataclass(frozen=True)
class Config:
    """A validated config file, in which every path is absolute. Make one with `load`.

    Parameters
    ----------
    data : DataSettings
        The ``study``, its input ``files`` and ``keep_models``, from ``[data]``.
    reading : ReadOptions
        The other keys of ``[data]``, which say how the files are read.
    settings : Settings
        The ``[embedding]``, ``[regression]`` and ``[compute]`` sections. `Study.fit` accepts it.
    predict : PredictSettings
        The ``[predict]`` section.
    checks : Checks
        The ``[checks]`` section.
    embed : EmbedSettings, optional
        The ``[embed]`` section, if there is one.

    Examples
    --------
    >>> from distreg_dask.config import Config
    >>> Config.load(None, {"checks": {"max_rmse": 0.8}}).checks.max_rmse
    0.8
    """

    data: DataSettings
    reading: ReadOptions
    settings: Settings
    predict: PredictSettings
    checks: Checks
    embed: EmbedSettings | None = None

    @classmethod
    def load(
        cls,
        path: PathOrUrl | None,
        overrides: Mapping[str, Mapping[str, Any]] = {},
        like: Settings | None = None,
    ) -> Config:
        """Read and validate a config file.

        Parameters
        ----------
        path : str, path or None
            A local TOML file, or None for the defaults. Paths in it are relative to its folder.
        overrides : mapping, optional
            Values that override the file's, as ``{section: {key: value}}``. Paths among them are
            relative to the working directory.
        like : Settings, optional
            Settings that the file and the overrides start from, such as `Study.settings` returns.

        Returns
        -------
        Config

        Examples
        --------
        >>> from pathlib import Path
        >>> from distreg_dask.config import Config
        >>> _ = Path("config.toml").write_text('[regression]\\nkernel = "laplace"\\nridge = 1.0')
        >>> config = Config.load("config.toml", {"regression": {"ridge": 0.1}})
        >>> config.settings.regression.kernel, config.settings.regression.ridge
        ('laplace', 0.1)
        """
        if "://" in str(path):
            raise InputError("A config is read from a local file, not from a URL. Copy it here.")
        from_file = (
            {} if path is None else _resolve_paths(_read_toml(Path(path)), Path(path).parent)
        )
        layers = [from_file, _resolve_paths(overrides, Path())]
        data, embed, predict, checks = (
            {key: value for layer in layers for key, value in layer.get(section, {}).items()}
            for section in ("data", "embed", "predict", "checks")
        )
        reading = {
            field.name: data.pop(field.name) for field in fields(ReadOptions) if field.name in data
        }
        for key in data.keys() - DataSettings.model_fields.keys():
            known = [*DataSettings.model_fields, *(field.name for field in fields(ReadOptions))]
            raise InputError(f"There is no setting data.{key}. {suggestion(key, known)}")
        config = cls(
            DataSettings.of("data", data),
            ReadOptions.of(**reading),
            Settings.from_sections(
                like.given() if like else {},
                *({s: v for s, v in layer.items() if s in _FIT_SECTIONS} for layer in layers),
            ),
            PredictSettings.of("predict", predict),
            Checks.of("checks", checks),
            EmbedSettings.of("embed", embed) if any("embed" in layer for layer in layers) else None,
        )
        config.predict.check()
        config._check_outputs()
        return config

    @property
    def study(self) -> str:
        """The study's location. A config that is used only for its settings may lack one."""
        if self.data.study is None:
            raise InputError('The config names no study. Add study = "my-study" under [data].')
        return self.data.study

    @property
    def only_embeds(self) -> bool:
        """Whether the config has an ``[embed]`` section, and nothing that asks for a model."""
        labels = self.reading.target or self.reading.targets is not None
        modelling = self.settings.regression.model_fields_set or self.predict.output
        return self.embed is not None and not (labels or modelling)

    @property
    def output_pattern(self) -> str:
        """A regular expression for every path or URL that a run may have written an output to."""
        return "|".join(map(_pattern_of_output, self._outputs.values())) or "(?!)"

    @property
    def _outputs(self) -> dict[str, str]:
        """The outputs that are given, by key."""
        outputs = {
            "predict.output": self.predict.output,
            "embed.output": self.embed.output if self.embed else None,
        }
        return {key: name for key, name in outputs.items() if name}

    def _check_outputs(self) -> None:
        """Refuse an output that would hide input from a run, or overwrite the other output."""
        if self.embed and (vectors := self.embed.output) is not None:
            output_kind(vectors, zarr=True)
            if any(f"{{{key}}}" in vectors for key in _PLACEHOLDERS):
                raise InputError(
                    "embed.output is kept up to date in one place, so it cannot hold {date}, {run} "
                    "or {model}. Give it a fixed name."
                )
        places = [
            *self._outputs.items(),
            ("data.study", self.data.study),
            ("data.targets", self.reading.targets),
            ("predict.targets", self.predict.targets),
            *(("data.files", pattern) for pattern in self.data.files),
            *(("predict.files", pattern) for pattern in self.predict.files),
        ]
        for (key, output), (other, place) in product(self._outputs.items(), places):
            if other != key and isinstance(place, str):
                name = re.sub(r"\[([*?[])]", r"\1", place)  # This undoes `glob.escape`.
                if re.fullmatch(_pattern_of_output(output), name.removeprefix("file://")):
                    raise InputError(
                        f"{key} is the same as {other}, or a folder that holds it. Give the output "
                        "a name of its own."
                    )

    @property
    def reading_to_predict(self) -> ReadOptions:
        """The reading options for files to predict: those of ``[data]``, without the column roles.

        The model already knows each column's role.
        """
        roles = ("target", "covariate", "features", "ignore", "categorical", "transform")
        return ReadOptions.of(
            **{**vars(self.reading), **dict.fromkeys(roles), "targets": self.predict.targets}
        )


def compute_overrides(
    workers: int | None = None,
    scheduler: str | None = None,
    memory: int | str | None = None,
    dashboard: bool = False,
) -> dict[str, Any]:
    """Return the keys of ``[compute]`` that these arguments override, for `Config.load`.

    A run uses either a local cluster or a scheduler, so giving one clears the config's other.
    """
    overrides: dict[str, Any] = {} if memory is None else {"memory": memory}
    if dashboard:
        overrides["dashboard"] = True
    if workers is not None or scheduler is not None:
        overrides |= {"workers": workers, "scheduler": scheduler}
    return overrides


def parse_assignments(texts: Sequence[str]) -> Sections:
    """Parse ``SECTION.KEY=VALUE`` texts. A value is read as TOML or, failing that, as a string."""
    sections: Sections = {}
    for text in texts:
        name, equals, written = text.partition("=")
        section, dot, key = name.strip().partition(".")
        if not (equals and dot and key):
            raise InputError(
                f"--set {text!r} should be SECTION.KEY=VALUE, such as regression.kernel=laplace."
            )
        try:
            value = tomllib.loads(f"value = {written}")["value"]
        except tomllib.TOMLDecodeError:
            value = {"True": True, "False": False}.get(written, written)
        sections.setdefault(section, {})[key.replace("-", "_")] = value
    return sections


def _read_toml(path: Path) -> Sections:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _pattern_of_output(output: str) -> str:
    """Return a regular expression for each name that an output may have, and all that is in it."""
    pattern = re.escape(output.removeprefix("file://").rstrip("/"))
    for key, values in _PLACEHOLDERS.items():
        pattern = pattern.replace(re.escape(f"{{{key}}}"), values)
    return f"{pattern}(/.*)?"


def _resolve_paths(sections: Mapping[str, Any], folder: Path) -> Sections:
    """Check the sections' names, and make their paths absolute, starting from `folder`."""

    def absolute(key: str, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, list | tuple):
            return [absolute(key, item) for item in value]
        if not isinstance(value, str) or "://" in value:
            return value
        path = os.path.abspath(folder / os.path.expanduser(value))
        if key == "output" and value.endswith("/"):  # The slash says that it is a folder.
            return os.path.join(path, "")
        if key != "files" or not glob.has_magic(value) or os.path.exists(path):
            return path
        # The value is a glob pattern, but the folder's own name must be matched literally.
        literal = glob.escape(os.path.abspath(folder))
        return os.path.normpath(os.path.join(literal, os.path.expanduser(value)))

    for section, values in sections.items():
        if not isinstance(values, Mapping):
            raise InputError(
                f"The setting {section!r} is outside any section. Put it under one, such as [data]."
            )
        if section not in _SECTIONS:
            raise InputError(f"There is no section [{section}]. {suggestion(section, _SECTIONS)}")
    return {
        section: {
            k: absolute(k, v) if k in _PATH_KEYS.get(section, ()) else v for k, v in values.items()
        }
        for section, values in sections.items()
    }
