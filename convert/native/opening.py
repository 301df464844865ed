"""Open a checkpoint, and find its architecture if its own config does not give one."""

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
from olmo_hybrid.checkpoint.native.step import Base, Checkpoint, nested_value
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_file, read_object
from olmo_hybrid.checkpoint.storage.downloads import is_hub_id, local_or_hub
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.checkpoint.storage.locations import Location, ParsedLocation, local_path
from olmo_hybrid.checkpoint.storage.staging import read_manifest
from olmo_hybrid.convert.hf.files import CARD, LICENSE_PATTERNS, TOKENIZER_PATTERNS
from olmo_hybrid.convert.metadata import provenance as origins
from olmo_hybrid.convert.native.borrowing import (
    ConfigSource,
    borrowed_experiment,
    fine_tuned_experiment,
    without_yarn,
)
from olmo_hybrid.convert.native.open_instruct import RunArguments, find_preset

BORROWED_KEY = "olmo_hybrid_borrowed"
"""In the config of an average, where the architecture of its steps came from."""

_MAX_BASES = 8
_WITHOUT_WEIGHTS = [CONFIG, CARD, *TOKENIZER_PATTERNS, *LICENSE_PATTERNS]
_TOKENIZER_NOTE = (
    "open-instruct does not save its tokenizer. If the run had another one or another chat "
    "template than the base model, pass --tokenizer or --chat-template."
)


def open_source(source: Location, config: Location | None = None) -> Checkpoint:
    return with_config(SavedWeights.find(source), config)


def with_config(saved: SavedWeights, config: Location | None) -> Checkpoint:
    """`config` is an experiment config, or a Hugging Face config, folder or Hub id."""
    if config is None:
        own = saved.own_config()
        if run := RunArguments.from_config(own):
            return _open_fine_tuned(saved, run, None)
        return Checkpoint.of(saved, own, _base_of_average(saved.step, own))

    with errors_are_fatal():
        given = _read_given(config)
        run = RunArguments.from_config(given.config)
    own_run = _own_arguments(saved)
    # A step that is the base model has arguments too, but they are of the run before this one.
    if run and not (own_run and _is_folder(config)):
        return _open_fine_tuned(saved, run, None)
    if own_run:
        is_base = given.is_hugging_face or _is_folder(config)
        return _open_fine_tuned(saved, own_run, given, given_is_base=is_base)
    if not given.is_hugging_face:
        with errors_are_fatal():
            return Checkpoint.of(saved, given.config)
    base = Base(given.folder, [_borrowed_note(given.name)])
    return Checkpoint.of(saved, borrowed_experiment(given, saved.index.tensors), base)


def _open_fine_tuned(
    saved: SavedWeights,
    run: RunArguments,
    given: ConfigSource | None,
    *,
    given_is_base: bool = False,
) -> Checkpoint:
    """Open a step of open-instruct. `given` is its base model, or else its architecture."""
    tensors, name = saved.index.tensors, run.preset_name
    model, preset, trained = find_preset(name), None, None
    if given and not given_is_base:
        # Only a config file or a preset that we do not know can have had YaRN of its own.
        trained = given if run.config_name and not model else without_yarn(given, tensors)
    elif model:
        preset, trained = name, ConfigSource(model, None, f"the run's preset, {name}")
    elif run.config_name:
        trained = _find_config_file(saved.step, name)
    if trained is None and given is None and (run.config_name or is_hub_id(name)):
        raise Refusal(
            "unknown_preset",
            f"The run built its model from '{shorten(name)}', which is neither a known preset of open-instruct or OLMo-core nor an OLMo-core config file within reach of the step.",
            "Pass the config that it trained as --config, or its base model if the two agree.",
        )

    notes = [_TOKENIZER_NOTE]
    try:
        base = _first_model(given if given and given_is_base else _base_of(run, saved.step))
    except (FatalError, UnavailableError):
        raise
    except Refusal as refusal:
        if trained is None:
            raise
        base = trained
        notes.append(f"{refusal} Without it, its licence and generation settings are left out.")
    if trained is None:
        trained = without_yarn(base, tensors)

    experiment, more = fine_tuned_experiment(run, trained, base, tensors)
    notes = [_borrowed_note(trained.name), *more, *notes]
    return Checkpoint.of(saved, experiment, Base(base.folder, notes, preset))


def _borrowed_note(name: str) -> str:
    return (
        f"The architecture was borrowed from {name}. Only the tensors' shapes confirm it: if "
        "training changed RoPE, a window or an epsilon, pass its own config as --config."
    )


def _base_of_average(step: Folder, experiment: dict[str, Any]) -> Base | None:
    """Return what an average remembers of steps whose architecture was borrowed."""
    record = experiment.get(BORROWED_KEY)
    if record is None:
        # Release 0.1.0 kept no record, but only borrowing gave a config these keys.
        looks_borrowed = experiment.keys() == {"model", origins.KEY} or bool(
            nested_value(experiment, "training", "max_seq_length")
        )
        if not (looks_borrowed and read_manifest(step).get("kind") == "average"):
            return None
    preset = nested_value(record, "preset")
    note = "The architecture of the averaged steps was borrowed. Only their shapes confirm it."
    return Base(
        None,
        [note],
        preset if isinstance(preset, str) and find_preset(preset) else None,
        has_copied_tokenizer=nested_value(record, "base_tokenizer") is True,
    )


def _own_arguments(saved: SavedWeights) -> RunArguments | None:
    """--config may be given because the step's own config is missing or damaged."""
    try:
        own = saved.own_config()
    except UnavailableError:
        raise
    except Refusal:
        return None
    run = RunArguments.from_config(own)
    if run is None:
        saved.notes.clear()
    return run


def _is_folder(config: Location) -> bool:
    return not ParsedLocation(config).is_url and local_path(config).is_dir()


def _read_given(config: Location) -> ConfigSource:
    if is_hub_id(config) and "/" in str(config) and not str(config).endswith(".json"):
        return _from_hub(str(config), None)
    path, shown = local_path(config), str(ParsedLocation(config))
    if _is_folder(config) or (not ParsedLocation(config).is_url and path.name == CONFIG):
        is_inside = not path.is_dir() or path.name == WEIGHTS_FOLDER
        folder = LocalFolder(path.parent if is_inside else path)
        return ConfigSource(read_object(folder, CONFIG), folder, shown)
    return ConfigSource(parse_object(read_file(config), shown), None, shown)


def _from_hub(repo: str, revision: str | None) -> ConfigSource:
    folder = local_or_hub(repo, _WITHOUT_WEIGHTS, revision)
    return ConfigSource(read_object(folder, CONFIG), folder, repo, repo)


def _find_config_file(step: Folder, path: str) -> ConfigSource | None:
    if not path.endswith(".json"):
        return None
    for file in origins.earlier_folders(step, path):
        if file.parent.has(file.name):
            folder = file.parent if file.name == CONFIG else None
            found = ConfigSource(read_object(file.parent, file.name), folder, str(file))
            if nested_value(found.experiment, "model", "d_model"):
                return found
    return None


def _first_model(base: ConfigSource) -> ConfigSource:
    """Follow a base that is itself a step of open-instruct back to a model with a tokenizer."""
    for _ in range(_MAX_BASES):
        run = RunArguments.from_config(base.config)
        if run is None:
            return base
        base = _base_of(run, base.folder)
    raise Refusal(
        "base_model_not_found",
        f"The base models lead in a circle through {base.name}.",
        "Pass one as --config.",
    )


def _base_of(run: RunArguments, step: Folder | None) -> ConfigSource:
    path = run.base.rstrip("/").removesuffix(f"/{WEIGHTS_FOLDER}")
    for candidate in origins.earlier_folders(step, path) if step else ():
        if folders := config_folders(candidate):
            return ConfigSource(read_object(folders[0], CONFIG), folders[0], str(candidate))
    cause = "it is not within reach of the step"
    if is_hub_id(run.base):
        try:
            return _from_hub(run.base, run.revision)
        except Refusal as refusal:
            cause = refusal.cause.removesuffix(".")
    raise Refusal(
        "base_model_not_found",
        f"The step's config only names its base model, {shorten(ParsedLocation(run.base))}, and {cause}.",
        "Pass that model's folder or Hub id as --config.",
    )
