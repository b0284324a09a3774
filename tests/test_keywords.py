"""The signatures that editors show list exactly the keywords that the methods accept."""

import inspect
from dataclasses import fields
from inspect import Parameter
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from distreg_dask import Bags, InputError, Study
from distreg_dask.core.embeddings import BUILT_IN
from distreg_dask.keywords import FitKeywords, ReadKeywords, SettingKeywords
from distreg_dask.readers import ReadOptions
from distreg_dask.settings import ComputeSettings, EmbeddingSettings, RegressionSettings, Settings
from tests.examples import gaussian_bags, long_table

# The embedding and `retune` are parameters of their own, and the cluster is a parameter of `Study`.
SETTINGS = {
    name: field
    for section in (EmbeddingSettings, RegressionSettings, ComputeSettings)
    for name, field in section.model_fields.items()
    if name not in ("embedding", "retune", "workers", "scheduler", "memory", "dashboard")
}
READ_OPTIONS = {field.name: field.default for field in fields(ReadOptions)}
PREDICTING = {"unlabelled", "model", "interval", "by", "output", "per_group", "additive"}
FITTING_METHODS = {
    "fit": {"like", "retune"},
    "plan": {"like", "retune"},
    "evaluate": {"folds", "group", "split", "seed", "importance", "output"}
    | {"backtest", "horizon", "gap", "plot"},
    "advise": set(),
}


def keyword_defaults(method, without=()):
    parameters = inspect.signature(method).parameters.values()
    assert [p.name for p in parameters if p.annotation is p.empty] in ([], ["self"])
    return {
        p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in without
    }


def choices(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return set().union(*map(choices, get_args(annotation)))


@pytest.mark.parametrize("name", FITTING_METHODS)
def test_a_fitting_method_lists_every_setting_with_its_default(name):
    method = getattr(Study, name)
    listed = keyword_defaults(method, FITTING_METHODS[name])
    assert listed == {key: field.default for key, field in SETTINGS.items()}
    assert Settings.from_keywords(**listed) == Settings()
    assert inspect.signature(method).parameters["embedding_arguments"].kind is Parameter.VAR_KEYWORD


@pytest.mark.parametrize(
    ("method", "own", "positional"),
    [
        (Study.add, {"replace", "append", "link", "dry_run"}, set()),
        (Study.predict, PREDICTING, set()),
        (Study.write_predictions, PREDICTING, set()),
        (Bags.from_frame, set(), {"bag", "weight"}),
    ],
)
def test_a_reading_method_lists_every_option_with_its_default(method, own, positional):
    listed = keyword_defaults(method, own)
    assert listed == {key: value for key, value in READ_OPTIONS.items() if key not in positional}
    assert ReadOptions.of(**listed) == ReadOptions()


def test_the_types_offer_the_choices_that_are_accepted():
    for name, annotation in get_type_hints(SettingKeywords).items():
        assert choices(annotation) - {"auto"} == choices(SETTINGS[name].annotation) - {"auto"}, name
    options = get_type_hints(ReadOptions)
    assert ReadKeywords.__annotations__.keys() == READ_OPTIONS.keys()
    for name, annotation in get_type_hints(ReadKeywords).items():
        assert choices(annotation) == choices(options[name]), name


def test_type_checkers_know_the_arguments_of_the_built_in_embeddings():
    arguments = {key for embedding in BUILT_IN for key in embedding().get_params()}
    assert FitKeywords.__annotations__.keys() == SETTINGS.keys() | arguments


def test_fit_describes_every_setting():
    assert [name for name in SETTINGS if f"\n{name} : " not in inspect.getdoc(Study.fit)] == []


@pytest.mark.parametrize("name", FITTING_METHODS)
def test_an_unknown_setting_is_an_input_error_with_advice(name, tmp_path):
    method = getattr(Study(tmp_path / "study"), name)
    with pytest.raises(InputError, match="Did you mean 'n_directions'"):
        method("sliced", n_direction=4)
    with pytest.raises(InputError, match=r"give it to Study\("):
        method(workers=2)


def test_an_unknown_reading_option_is_an_input_error_with_advice(tmp_path):
    bags, labels = gaussian_bags(10)
    table, study = long_table(bags, y=labels), Study(tmp_path / "study")
    study.add(table, target="y")
    study.fit("sliced")
    for method in (study.add, study.predict, Bags.from_frame):
        with pytest.raises(InputError, match="Did you mean 'ignore'"):
            method(table, ignor="x1")
