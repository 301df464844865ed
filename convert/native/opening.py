"""Open a native checkpoint, and find the config that describes its model.

Usually that is the step's own config. But a user may give another one, even a Hugging Face config.
And a step of open-instruct has only its run's arguments, which name a preset and a base model.
"""

from typing import Any

from olmo_hybrid.checkpoint.errors import (
    FatalError,
    Refusal,
    UnavailableError,
    errors_are_fatal,
    shorten,
)
from olmo_hybrid.checkpoint.formats.dcp_writer import WEIGHTS_FOLDER
from olmo_hybrid.checkpoint.native.saved import CONFIG, SavedWeights, config_folders
from olmo_hybrid.checkpoint.native.step import BaseModelInfo, Checkpoint, nested_value
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.opening import read_file
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.hf.files import CARD, LICENSE_PATTERNS, TOKENIZER_PATTERNS
from olmo_hybrid.convert.metadata.provenance import IMPORT_KEY, resolve_config_path
from olmo_hybrid.convert.native.base_model import (
    ConfigSource,
    borrowed_experiment,
    fine_tuned_experiment,
    without_yarn,
)
from olmo_hybrid.convert.native.open_instruct import RunArguments, find_preset

BORROWED_KEY = "olmo_hybrid_borrowed"
"""In the config of an average, this key says where the architecture of its steps came from."""

_MAX_BASE_MODELS = 8
_BASE_MODEL_FILES = [CONFIG, CARD, *TOKENIZER_PATTERNS, *LICENSE_PATTERNS]
_TOKENIZER_NOTE = (
    "open-instruct does not save its tokenizer. If the run had another one or another chat "
    "template than the base model, pass --tokenizer or --chat-template."
)


def open_native(location: Location, config: Location | None = None) -> Checkpoint:
    """Open a native checkpoint. No weights are read.

    Args:
        location: A step folder, its `model_and_optim` or an unsharded model.
        config: An experiment config, or a Hugging Face config, folder or Hub id, to use in place
            of the step's own config.
    """
    saved = SavedWeights.find(location)
    if config is not None:
        return _open_with_given_config(saved, config)
    own_config = saved.own_config()
    run = RunArguments.from_config(own_config)
    if run:
        return _open_fine_tuned(saved, run)
    return Checkpoint.of(saved, own_config, _base_of_average(saved.step, own_config))


def _open_with_given_config(saved: SavedWeights, config: Location) -> Checkpoint:
    with errors_are_fatal():
        given = _read_given_config(config)
        given_run = RunArguments.from_config(given.config)
    own_run = _own_run_arguments(saved)

    # If the base model is a step of open-instruct, its arguments are those of an earlier run.
    if own_run and _is_folder(config):
        return _open_fine_tuned(saved, own_run, given_base=given)
    if given_run:
        return _open_fine_tuned(saved, given_run)
    if own_run and given.is_hugging_face:
        return _open_fine_tuned(saved, own_run, given_base=given)
    if own_run:
        return _open_fine_tuned(saved, own_run, given_architecture=given)
    if given.is_hugging_face:
        base = BaseModelInfo(given.folder, [_borrowed_note(given.name)])
        return Checkpoint.of(saved, borrowed_experiment(given, saved.index.tensors), base)
    with errors_are_fatal():
        return Checkpoint.of(saved, given.config)


def _open_fine_tuned(
    saved: SavedWeights,
    run: RunArguments,
    *,
    given_base: ConfigSource | None = None,
    given_architecture: ConfigSource | None = None,
) -> Checkpoint:
    """Open a step of open-instruct. The user may have given its base model or its architecture."""
    tensors = saved.index.tensors
    preset_config = find_preset(run.preset_name)
    preset_name = None
    # The config that the run built its model from.
    trained: ConfigSource | None = None
    if given_architecture:
        # Only a config file, or a preset that we do not know, can have had YaRN of its own.
        if run.config_name and not preset_config:
            trained = given_architecture
        else:
            trained = without_yarn(given_architecture, tensors)
    elif preset_config:
        preset_name = run.preset_name
        trained = ConfigSource(preset_config, None, f"the run's preset, {preset_name}")
    elif run.config_name:
        trained = _find_config_file(saved.step, run.preset_name)
    if trained is None and given_base is None and (run.config_name or is_hub_id(run.preset_name)):
        raise Refusal(
            "unknown_preset",
            f"The run built its model from '{shorten(run.preset_name)}', which is neither a known "
            "preset of open-instruct or OLMo-core nor an OLMo-core config file within reach of "
            "the step.",
            "Pass the config that it trained as --config, or its base model if the two agree.",
        )

    base_notes = [_TOKENIZER_NOTE]
    try:
        base = _earliest_base_model(given_base or _find_base_model(run, saved.step))
    except (FatalError, UnavailableError):
        raise
    except Refusal as refusal:
        if trained is None:
            raise
        base = trained
        base_notes.append(
            f"{refusal} Without it, its license and generation settings are left out."
        )
    if trained is None:
        trained = without_yarn(base, tensors)

    experiment, config_notes = fine_tuned_experiment(run, trained, base, tensors)
    notes = [_borrowed_note(trained.name), *config_notes, *base_notes]
    return Checkpoint.of(saved, experiment, BaseModelInfo(base.folder, notes, preset_name))


def _borrowed_note(name: str) -> str:
    return (
        f"The architecture was borrowed from {name}. Only the tensors' shapes confirm it: if "
        "training changed RoPE, a window or an epsilon, pass its own config as --config."
    )


def _base_of_average(step: Folder, experiment: dict[str, Any]) -> BaseModelInfo | None:
    """Return what an average remembers of steps whose architecture was borrowed."""
    record = experiment.get(BORROWED_KEY)
    if record is None:
        # Release 0.1.0 kept no record, but only borrowing gave a config these keys.
        has_only_borrowed_keys = experiment.keys() == {"model", IMPORT_KEY}
        has_run_arguments = bool(nested_value(experiment, "training", "max_seq_length"))
        if not has_only_borrowed_keys and not has_run_arguments:
            return None
        if read_manifest(step).kind != "average":
            return None
    preset = nested_value(record, "preset")
    note = "The architecture of the averaged steps was borrowed. Only their shapes confirm it."
    return BaseModelInfo(
        None,
        [note],
        preset if isinstance(preset, str) and find_preset(preset) else None,
        has_copied_tokenizer=nested_value(record, "base_tokenizer") is True,
    )


def _own_run_arguments(saved: SavedWeights) -> RunArguments | None:
    """Return the open-instruct arguments in a step's config, which may be missing or damaged."""
    try:
        own = saved.own_config()
    except UnavailableError:
        raise
    except Refusal:
        return None
    run = RunArguments.from_config(own)
    if run is None:
        # These notes are about a config that is not going to be used.
        saved.notes.clear()
    return run


def _is_folder(config: Location) -> bool:
    return not ParsedLocation(config).is_url and local_path(config).is_dir()


def _read_given_config(config: Location) -> ConfigSource:
    """Read the value of --config, which is a Hub id, a model's folder or a file."""
    if is_hub_id(config) and "/" in str(config) and not str(config).endswith(".json"):
        return _from_hub(str(config), None)
    parsed = ParsedLocation(config)
    path = local_path(config)
    if _is_folder(config):
        folder = LocalFolder(path.parent if path.name == WEIGHTS_FOLDER else path)
    elif not parsed.is_url and path.name == CONFIG:
        folder = LocalFolder(path.parent)
    else:
        return ConfigSource(parse_object(read_file(config), str(parsed)), None, str(parsed))
    return ConfigSource(read_object(folder, CONFIG), folder, str(parsed))


def _from_hub(repo: str, revision: str | None) -> ConfigSource:
    folder = local_or_hub(repo, _BASE_MODEL_FILES, revision)
    return ConfigSource(read_object(folder, CONFIG), folder, repo, repo)


def _find_config_file(step: Folder, path: str) -> ConfigSource | None:
    """Return the OLMo-core config at a path that a run's arguments name, if it is there."""
    if not path.endswith(".json"):
        return None
    for file in resolve_config_path(step, path):
        if file.parent.has(file.name):
            folder = file.parent if file.name == CONFIG else None
            found = ConfigSource(read_object(file.parent, file.name), folder, str(file))
            if nested_value(found.experiment, "model", "d_model"):
                return found
    return None


def _earliest_base_model(base: ConfigSource) -> ConfigSource:
    """Follow a base that is itself a step of open-instruct back to a model with a tokenizer."""
    for _ in range(_MAX_BASE_MODELS):
        run = RunArguments.from_config(base.config)
        if run is None:
            return base
        base = _find_base_model(run, base.folder)
    raise Refusal(
        "base_model_not_found",
        f"The base models lead in a circle through {base.name}.",
        "Pass one as --config.",
    )


def _find_base_model(run: RunArguments, step: Folder | None) -> ConfigSource:
    """Return the config of a run's base model, from near the step or else from the Hub."""
    if step:
        path = run.base.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
        for candidate in resolve_config_path(step, path):
            folders = config_folders(candidate)
            if folders:
                return ConfigSource(read_object(folders[0], CONFIG), folders[0], str(candidate))
    reason = "It is not within reach of the step."
    if is_hub_id(run.base):
        try:
            return _from_hub(run.base, run.revision)
        except Refusal as refusal:
            reason = refusal.cause
    name = shorten(ParsedLocation(run.base))
    raise Refusal(
        "base_model_not_found",
        f"The step's config only names its base model, {name}. {reason}",
        "Pass that model's folder or Hub id as --config.",
    )
