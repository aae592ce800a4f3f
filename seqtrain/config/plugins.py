"""Loads --user-dir, a user's package that registers architectures and criterions.

Only the command line or a program can name one. A checkpoint or a configuration file cannot.
"""

import importlib.util
import pkgutil
import sys
import threading
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from seqtrain.config.declarations import declarations
from seqtrain.config.fairseq_plugins import fairseq_stand_in
from seqtrain.config.model import ARCHITECTURES, Architecture, ModelOptions, architecture_defaults
from seqtrain.errors import InputError

# fairseq imports the modules in these folders, whether or not the package does.
_SCANNED_FOLDERS = ("tasks", "models")
_lock = threading.Lock()  # Replicas may be threads of one process.


def register_architecture(name: str, base: str = "transformer", **options: Any) -> None:
    """Make `--arch NAME` mean the architecture `base` with these model options.

    The options are the model's flags with underscores, such as encoder_layers=12.
    """
    known = {d.name: d for d in declarations(ModelOptions) if d.name != "arch"}
    for option, value in options.items():
        if option not in known:
            raise InputError(
                f"the architecture {name} sets {option}, which is not an option of the model.",
                "`seqtrain train --help` lists those under Model.",
            )
        known[option].check_type(value)
        known[option].check_range(value)
    architecture_defaults({"arch": base})  # This refuses an unknown name.
    parent = ARCHITECTURES[base]
    # A width that is named here counts as chosen, so a decoder that follows the encoder takes it.
    sizes = parent.defaults if parent.derive else parent.implied_by(options)
    follows = parent.decoder_follows_encoder and not any(
        option in options for option in ("decoder_embed_dim", "decoder_ffn_embed_dim")
    )
    ARCHITECTURES[name] = Architecture({**sizes, **options}, follows, parent.derive)


def load_user_dir(user_dir: str | None) -> None:
    """Import a package or one Python file, once in each process."""
    if user_dir is None:
        return
    path = Path(user_dir).expanduser().resolve()
    with _lock:
        spec = _module_spec(path, user_dir)
        if _is_imported(spec):
            return
        if spec.name in sys.modules or spec.name in {*sys.stdlib_module_names, "fairseq"}:
            raise InputError(f"another module has the name {spec.name}.", "Rename it.", user_dir)
        try:
            with fairseq_stand_in():
                _import(spec, path)
        except Exception as error:
            for name in [name for name in sys.modules if name.partition(".")[0] == spec.name]:
                del sys.modules[name]
            raise _located_in_plugin(error, path) from None


def _module_spec(path: Path, user_dir: str) -> ModuleSpec:
    file, name = (path / "__init__.py", path.name) if path.is_dir() else (path, path.stem)
    if file.is_file() and (spec := importlib.util.spec_from_file_location(name, file)):
        return spec
    if not any((path / folder).is_dir() for folder in _SCANNED_FOLDERS):
        remedy = "Name a folder with an __init__.py, or a .py file."
        raise InputError("--user-dir finds no Python module here.", remedy, user_dir)
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = [str(path)]
    return spec


def _is_imported(spec: ModuleSpec) -> bool:
    def places(of: ModuleSpec) -> list[Path]:
        return [Path(p).resolve() for p in of.submodule_search_locations or [of.origin or ""]]

    found = getattr(sys.modules.get(spec.name), "__spec__", None)
    return found is not None and places(found) == places(spec)


def _import(spec: ModuleSpec, path: Path) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if spec.loader is not None:
        spec.loader.exec_module(module)
    for folder in _SCANNED_FOLDERS:
        for found in pkgutil.iter_modules([str(path / folder)]):
            if not found.name.startswith("_"):
                importlib.import_module(f"{spec.name}.{folder}.{found.name}")


def _located_in_plugin(error: Exception, path: Path) -> InputError:
    """Return the error, located at the last line of the user's code in its traceback."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    in_plugin = [place for place in places if Path(place[0]).is_relative_to(path)]
    file, line = in_plugin[-1] if in_plugin else (str(path), None)
    if isinstance(error, InputError):
        return InputError(error.problem, error.remedy, file, line)
    return InputError(f"--user-dir failed to load: {type(error).__name__}: {error}", "", file, line)
