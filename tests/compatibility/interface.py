"""Describe the public interface of the installed version, using nothing but that interface.

    python -m tests.compatibility.interface

Run it on a checkout of a release to write that release's record, which is never written again.
"""

import dataclasses
import inspect
import io
import json
import pkgutil
import re
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from distreg_dask import Bags, BagTransformer, DistributionClassifier, DistributionRegressor, Study
from distreg_dask.cli import app, execute
from distreg_dask.config import Config
from tests.compatibility.generate_release import draw

EXPORTING = (
    "distreg_dask",
    "distreg_dask.core.embeddings",
    "distreg_dask.experiments",
    "distreg_dask.theory",
)
DOCUMENTED = (
    "distreg_dask.config:Config",
    "distreg_dask.errors:InputError",
    "distreg_dask.pipeline.run:Monitor",
    "distreg_dask.readers:ReadOptions",
    "distreg_flows.environment:NO_TELEMETRY",
    "distreg_flows.flows:ChecksFailed",
    "distreg_flows.flows:count_modes",
    "distreg_flows.flows:refresh",
    "distreg_flows.flows:score",
)
SPECIAL = ("__array__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    """List each parameter as its name, its kind and, if it has one, its default."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def members(cls):
    """Name the public fields, properties and methods that distreg itself gives a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("distreg")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if name in SPECIAL or not name.startswith("_"))


def describe_python():
    """Return the import paths with their members, and the parameters of those that are called."""
    exported = [f"{m}:{name}" for m in EXPORTING for name in pkgutil.resolve_name(m).__all__]
    names, signatures = {}, {}
    for path in (*exported, *DOCUMENTED):
        thing, names[path] = pkgutil.resolve_name(path), []
        if inspect.isclass(thing):
            # scikit-learn generates the `set_*_request` methods.
            names[path] = [name for name in members(thing) if not name.endswith("_request")]
            if inspect.isfunction(thing.__init__) and not getattr(thing, "_is_protocol", False):
                signatures[path] = parameters(thing)
            for name in names[path]:
                if inspect.isroutine(method := getattr(thing, name, None)) and name not in SPECIAL:
                    signatures[f"{path}.{name}"] = parameters(method)
        elif inspect.isfunction(function := getattr(thing, "fn", thing)):
            signatures[path] = parameters(function)
    return names, signatures


def describe_commands():
    """Give each command's positional arguments by place, and its flags by every spelling."""
    commands = {}
    for name in (name for name in app if not name.startswith("-")):
        arguments = app[name].assemble_argument_collection(default_parameter=app.default_parameter)
        commands[name] = {
            spelling: {
                "required": argument.required,
                "takes": list(argument.token_count()),
                "several": bool(argument.parameter.consume_multiple),
                "default": None if argument.required else default_of(argument),
                "choices": list(argument.get_choices() or ()),
            }
            for argument in arguments
            if argument.parse and not argument.children
            for spelling in (argument.names if argument.index is None else [str(argument.index)])
        }
    return commands


def default_of(argument):
    """Return an argument's default, or None if the default is to leave it out."""
    default = argument.field_info.default
    return default if isinstance(default, bool | int | float | str) else None


def keys(value, prefix=""):
    """Return the dotted paths of all the keys in a JSON value. ``[]`` stands for any item."""
    if isinstance(value, dict):
        nested = ({prefix + k} | keys(v, f"{prefix}{k}.") for k, v in value.items())
    elif isinstance(value, list):
        nested = (keys(item, f"{prefix[:-1]}[].") for item in value)
    else:
        nested = ()
    return set().union(*nested)


def observe(folder):
    """Use a tiny study, and return the JSON keys, columns and attributes that its results have."""
    printed, columns = {}, {}

    def run(title, line, status=0):
        with redirect_stdout(io.StringIO()) as out:
            words = [word.replace("@", f"{folder}/") for word in line.split()]
            assert execute([*words, "--json"]) == status, line
        printed[title] = sorted(keys(json.loads(out.getvalue())))
        if "-o @out.csv" in line:
            columns[title] = pd.read_csv(folder / "out.csv").columns.tolist()

    rows = draw(range(36), 0)
    rows.to_csv(folder / "rows.csv", index=False)
    roles = "--weight w --covariate age --target y --target kind"
    sliced = "--embedding sliced --set embedding.n_directions=2 --set embedding.n_quantiles=2"
    given = f"{sliced} --kernel gaussian --length-scale 2 --ridge 0.01"
    run("add --dry-run", f"add @study @rows.csv {roles} --dry-run")
    run("add", f"add @study @rows.csv {roles}")
    run("remove", "remove @study b035")
    run("simulate", "simulate modes @simulated.csv --bags 2 --points 4")
    columns["simulate"] = pd.read_csv(folder / "simulated.csv").columns.tolist()
    run("fit --dry-run", f"fit @study {sliced} --dry-run")
    run("fit", f"fit @study {sliced}")
    run("predict", "predict @study -o @out.csv")
    run("predict --interval", "predict @study @rows.csv -o @out.csv --interval 0.8")
    run("predict --by", "predict @study -o @out.csv --by colour")
    run("evaluate", f"evaluate @study {given} --folds 2 --importance -o @out.csv")
    run("advise", f"advise @study {given}")
    run("export", "export @study -o @model.zip")
    run("predict with a model file", "predict @model.zip @rows.csv -o @out.csv --interval 0.8")
    run("export --embeddings", "export @study --embeddings -o @out.csv")
    run("pin", "pin @study 1")
    run("status", "status @study")
    run("pin --clear", "pin @study --clear")
    run("gc --dry-run", "gc @study --dry-run")
    run("gc", "gc @study")
    run("verify", "verify @study")
    grid = "--embedding mean --bags 16 --points 8 --dim 2 --max-modes 2 --repetitions 1"
    run("experiment", f"experiment modes -o @results --quick {grid}")

    # `distreg run --json` prints this dataclass. The second run has a model to review.
    (folder / "inbox").mkdir()
    (folder / "inbox/broken.csv").write_text("bag,u,v,y\nb900,0.5\n")
    (folder / "config.toml").write_text(
        '[data]\nstudy = "scheduled"\nfiles = "inbox/*.csv"\ntarget = "y"\n'
        '[embedding]\nname = "mean"\nn_features = 8\n'
        '[regression]\nkernel = "gaussian"\nlength_scale = 1.0\nridge = 0.01\n'
        '[predict]\nfiles = "inbox/*.csv"\noutput = "predictions.csv"\n'
    )
    config, study, found = Config.load(folder / "config.toml"), Study(folder / "scheduled"), set()
    for day, numbers in enumerate([range(12), range(12, 16)]):
        points = draw(numbers, day)[["bag", "u", "v", "y"]]
        points.to_csv(folder / f"inbox/{day}.csv", index=False)
        with warnings.catch_warnings(action="ignore"):
            refreshed = study.refresh(config)
        found |= keys(json.loads(json.dumps(dataclasses.asdict(refreshed))))
    printed["run"] = sorted(found)
    run("report", "report @scheduled -o @report.html")

    bags = Bags.from_frame(rows[["bag", "u", "v"]])
    labels = rows.drop_duplicates("bag")
    objects = {
        "DistributionRegressor": DistributionRegressor("sliced").fit(bags, labels["y"]),
        "DistributionClassifier": DistributionClassifier("sliced").fit(bags, labels["kind"]),
        "BagTransformer": BagTransformer().fit(bags),
        "Study.add": study.add(points),
        "Study.fit": study.fit(config.settings),
        "Study.plan": study.plan(config.settings),
        "Study.evaluate": study.evaluate(config.settings, folds=2),
        "Study.advise": study.advise(config.settings),
        "Study.embeddings": study.embeddings(),
        "Study.gram": study.gram(),
        "Study.status": study.status(),
        "Study.gc": study.gc(),
        "Study.verify": study.verify(),
        "Study.refresh": refreshed,
        "Study.refresh.review": refreshed.review,
        "Study.refresh.predict": refreshed.predict,
    }
    attributes = {
        title: sorted(name for name in dir(thing) if is_public(name, thing))
        for title, thing in objects.items()
    }
    attributes["DistributionRegressor.solver_"] = sorted(objects["DistributionRegressor"].solver_)

    chunk = next(
        path for path in (folder / "study/shards").glob("*/points/c/**/*") if is_data(path)
    )
    chunk.write_bytes(b"damaged")
    run("verify with damage", "verify @study", status=1)
    return {"json": printed, "columns": columns, "attributes": attributes}


def is_data(path):
    """Say whether a path is a file that holds something."""
    return path.is_file() and path.stat().st_size > 0


def is_public(name, thing):
    """Say whether users may rely on an attribute. Of an estimator, only fitted ones are listed."""
    if hasattr(thing, "get_params"):
        return not name.startswith("_") and name.endswith("_")
    return not name.startswith("_") or name in SPECIAL


def main():
    """Write the record, unless this version has one."""
    target = Path(__file__).with_name(f"interface-{version('distreg-dask')}.json")
    if target.exists():
        raise SystemExit(f"{target.name} exists, and a release's record is never written again.")
    names, signatures = describe_python()
    with tempfile.TemporaryDirectory() as folder:
        observed = observe(Path(folder))
    record = {"names": names, "signatures": signatures, "commands": describe_commands(), **observed}
    text = json.dumps(record, indent=1, ensure_ascii=False)
    # Each parameter and each flag takes one line.
    for pattern in (r"(?<=\n   )\[\n.*?\n   \]", r'\{\n    "required".*?\n   \}'):
        text = re.sub(pattern, lambda m: re.sub(r"\n *", " ", m[0]), text, flags=re.DOTALL)
    target.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
