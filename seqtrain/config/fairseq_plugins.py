"""A stand-in for the package `fairseq`, with which a plug-in can define Transformer sizes.

Any other name can be imported, as plug-ins import more than they use, but using it is refused.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from seqtrain.config.conditions import flag_of
from seqtrain.config.declarations import declarations
from seqtrain.config.model import ARCHITECTURES, Architecture, ModelOptions, PositionLimits
from seqtrain.errors import InputError

ArchitectureFunction = Callable[[Namespace], object]

_REMEDY = (
    "A fairseq plug-in can only name sizes for the model `transformer` here. Write a loss as a "
    "seqtrain.Criterion. To use a checkpoint of the standard Transformer, leave out --user-dir."
)
# These matter only together with another setting, which is itself refused.
_DEPENDENT_SETTINGS = ("quant_noise_pq_block_size", "adaptive_softmax_factor", "min_params_to_wrap")
_DECODER_WIDTHS = ("decoder_input_dim", "decoder_output_dim")


class _Arguments(Namespace):
    """The `args` of an architecture function. It ignores assignments to what the user chose."""

    __slots__ = ("_chosen",)

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_chosen", chosen)
        vars(self).update(PositionLimits().to_dict(), **chosen)  # fairseq's task sets the limits.

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._chosen:
            super().__setattr__(name, value)


def _fill_in(architecture: Architecture, args: Namespace) -> None:
    """Set the defaults that fairseq's function for this architecture would set."""
    values = {**ModelOptions().to_dict(), **architecture.implied_by(vars(args)), **vars(args)}
    for name, value in (
        dict.fromkeys(_DECODER_WIDTHS, values["decoder_embed_dim"]) | values
    ).items():
        setattr(args, name, value)


def _options_set_by(
    function: ArchitectureFunction, name: str, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    known = {declaration.name: declaration for declaration in declarations(ModelOptions)}
    args = _Arguments({option: chosen[option] for option in chosen if option in known})
    place = function.__code__.co_filename, function.__code__.co_firstlineno
    try:
        function(args)
    except Exception as error:
        cause = error.problem if isinstance(error, InputError) else repr(error)
        raise InputError(f"the architecture {name} failed: {cause}", _REMEDY, *place) from None
    _fill_in(_BASE, args)  # fairseq does this when it builds the model.
    values = vars(args)
    relu_dropout = values.pop("relu_dropout", 0.0)
    values["activation_dropout"] = values["activation_dropout"] or relu_dropout
    for option, value in values.items():
        is_width = option in _DECODER_WIDTHS and value == values["decoder_embed_dim"]
        if option in known:
            known[option].check_type(value)
        elif value and not is_width and option not in _DEPENDENT_SETTINGS:
            problem = f"the architecture {name} sets {flag_of(option)}, which our model lacks."
            raise InputError(problem, _REMEDY, *place)
    return {option: values[option] for option in known.keys() - {*chosen, "arch"}}


def _register_model_architecture(
    model_name: str, arch_name: str
) -> Callable[[ArchitectureFunction], ArchitectureFunction]:
    if model_name != "transformer":
        raise InputError(f"{arch_name} is an architecture of the model {model_name}.", _REMEDY)

    def register(function: ArchitectureFunction) -> ArchitectureFunction:
        ARCHITECTURES[arch_name] = Architecture(
            {}, derive=partial(_options_set_by, function, arch_name)
        )
        return function

    return register


_BASE = ARCHITECTURES["transformer"]
_FUNCTIONS = {
    "base_architecture": partial(_fill_in, _BASE),
    "tiny_architecture": partial(_fill_in, ARCHITECTURES["transformer_tiny"]),
    **{name: partial(_fill_in, architecture) for name, architecture in ARCHITECTURES.items()},
}
_CONTENTS: dict[str, Mapping[str, Any]] = {
    "fairseq.models": {"register_model_architecture": _register_model_architecture},
    "fairseq.models.transformer": _FUNCTIONS,
    "fairseq.models.transformer.transformer_legacy": _FUNCTIONS,
}


class _StandIn(ModuleType):
    """Stands in for a module, class or function of fairseq."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(_CONTENTS.get(name, {}))

    def __getattr__(self, name: str) -> "_StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        return _StandIn(f"{self.__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("__") or isinstance(value, _StandIn)):  # Importing sets those.
            self._refuse(f"replaces {name} in")
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("calls")

    def __mro_entries__(self, bases: Any) -> NoReturn:
        self._refuse("derives a class from")

    def _refuse(self, use: str) -> NoReturn:
        raise InputError(f"this plug-in {use} {self.__name__}, which seqtrain lacks.", _REMEDY)


class _StandInImporter:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if _is_fairseq(name) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no code to run."""


@contextmanager
def fairseq_stand_in() -> Iterator[None]:
    """In this block, `import fairseq` gives the stand-in, even where fairseq is installed."""
    real, importer = _remove_fairseq_modules(), _StandInImporter()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        _remove_fairseq_modules()
        sys.modules.update(real)


def _remove_fairseq_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_fairseq(name)}


def _is_fairseq(module: str) -> bool:
    return module.partition(".")[0] == "fairseq"
