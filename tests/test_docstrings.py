"""Every public name has a numpydoc docstring, and its examples run."""

import doctest
import inspect
import re
from pkgutil import resolve_name

import pytest

import distreg_dask
from distreg_dask import theory
from distreg_dask.core.embeddings import BUILT_IN

FLOWS = [f"distreg_flows.flows:{name}" for name in ("refresh", "embed", "score", "count_modes")]
FLOWS += [f"distreg_flows.tasks:{name}" for name in ("add", "embed", "fit", "predict")]
LIBRARY = [
    *(f"distreg_dask:{name}" for name in distreg_dask.__all__),
    *(f"distreg_dask.theory:{name}" for name in theory.__all__),
    "distreg_dask.config:Config",
]


def find_callables(paths):
    """Map a name to each of these classes and functions, and to each of the classes' methods.

    A method that several classes inherit is listed once, and scikit-learn's own are left out.
    """
    found = {}
    for path in paths:
        public = resolve_name(path)
        found[path.partition(":")[2]] = public
        for base in public.__mro__ if inspect.isclass(public) else ():
            for name, member in vars(base).items():
                method = getattr(member, "__func__", member)
                if inspect.isfunction(method) and is_public(name, method):
                    found[inspect.unwrap(method).__qualname__] = method
    return found


def is_public(name, method):
    return not name.startswith("_") and method.__module__.startswith("distreg")


def split_sections(docstring):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring or ""), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def list_parameters(function):
    """Name the parameters that the source declares, in which ``**options`` counts as one."""
    if inspect.isclass(function):
        if not inspect.isfunction(function.__init__) or getattr(function, "_is_protocol", False):
            return []
        function = function.__init__
    declared = inspect.getargs(inspect.unwrap(function).__code__)
    names = [*declared.args, declared.varargs, declared.varkw]
    return [name for name in names if name not in (None, "self", "cls")]


def find_omissions(function):
    sections = split_sections(function.__doc__)
    omissions = [] if ">>>" in sections.get("Examples", "") else ["Examples"]
    # An entry's names stand at the margin, before any colon, and its description is indented.
    entries = " ".join(re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), re.M))
    described = re.findall(r"\w+", entries)
    if "embedding_arguments" in described:  # With the settings listed, that is all that is left.
        described.append("settings")
    omissions += [name for name in list_parameters(function) if name not in described]
    returns = getattr(function, "__annotations__", {}).get("return") not in (None, "None")
    if returns and not {"Returns", "Yields"} & sections.keys():
        omissions.append("Returns")
    return omissions


CALLABLES = find_callables(LIBRARY)
# The methods of these classes are small accessors and hooks, which a sentence describes in full.
DESCRIBED_IN_PROSE = {"BagArray", "Monitor"}
EMBEDDING_CLASSES = {"Embedding", *(base.__name__ for kind in BUILT_IN for base in kind.__mro__)}


@pytest.mark.parametrize("name", CALLABLES)
def test_a_public_callable_documents_its_parameters_and_result_and_has_an_example(name):
    omissions, owner = find_omissions(CALLABLES[name]), name.rpartition(".")[0]
    if owner in DESCRIBED_IN_PROSE:
        assert CALLABLES[name].__doc__
    elif owner in EMBEDDING_CLASSES:  # distreg calls these methods, so the class has the example.
        assert omissions in ([], ["Examples"])
    else:
        assert omissions == []


@pytest.mark.parametrize("path", FLOWS)
def test_a_flow_is_documented_likewise(path):
    """The flows' examples need a Prefect server, so the tests of the flows run them."""
    assert find_omissions(resolve_name(path).fn) == []


def test_omissions_are_found():
    def function(first, *rest, second=0) -> int:
        """Do something.

        Parameters
        ----------
        first : int
            Not the second.
        """

    assert find_omissions(function) == ["Examples", "second", "rest", "Returns"]


@pytest.mark.parametrize("name", CALLABLES)
def test_the_examples_run_in_an_empty_folder(name, tmp_path, monkeypatch):
    """An example may use the names of `distreg_dask` without importing them, but nothing else."""
    monkeypatch.chdir(tmp_path)
    names = {public: getattr(distreg_dask, public) for public in distreg_dask.__all__}
    docstring = CALLABLES[name].__doc__ or ""
    examples = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert not failed, "".join(report)
