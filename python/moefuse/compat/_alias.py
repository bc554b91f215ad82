"""Makes the other libraries' own names import this package's modules."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_LIBRARIES = ("flashinfer", "aiter")
_PACKAGE = "moefuse.compat."
_installed: set[str] = set()


def _lack(name: str) -> str:
    library = name.partition(".")[0]
    return f"{name} does not exist here: {library} is moefuse's, which has only its MoE parts"


def _attribute_refusal(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise AttributeError(_lack(f"{module}.{name}"))

    return refuse


class _MissingModules:
    """Every module that exists is in sys.modules, so whatever is still looked for is missing."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        theirs = name.removeprefix(_PACKAGE)
        # importlib.util.find_spec is how programs ask whether a module exists. It must not raise.
        is_question = sys._getframe(1).f_back.f_code.co_name == "find_spec"  # type: ignore[union-attr]
        if theirs.partition(".")[0] in _installed and not is_question and name not in sys.modules:
            raise ModuleNotFoundError(_lack(theirs), name=theirs)


def install(*libraries: str) -> None:
    """From now on, `import flashinfer` and `import aiter`, or those named, give moefuse's.

    It affects this process only, and must come before their first import.
    """
    wanted = [each for each in libraries or _LIBRARIES if each not in _installed]
    for library in wanted:
        if library not in _LIBRARIES:
            raise ValueError(f"the library is {library!r}; expected flashinfer or aiter")
        if library in sys.modules:
            raise RuntimeError(
                f"{library} is already imported, and whoever imported it would keep it; "
                "call moefuse.compat.install() earlier"
            )
    for library in wanted:
        root = importlib.import_module(_PACKAGE + library)
        below = pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
        for module in [root, *(importlib.import_module(each.name) for each in below)]:
            name = module.__name__.removeprefix(_PACKAGE)
            vars(module)["__getattr__"] = _attribute_refusal(name)
            sys.modules[name] = module
        _installed.add(library)
    if _MissingModules not in sys.meta_path:
        sys.meta_path.insert(0, _MissingModules)
