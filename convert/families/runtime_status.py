"""Look up one model in the table of runtime limits."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from olmo_hybrid.convert.families.hf_config import Config
from olmo_hybrid.convert.families.runtime_limits import (
    LIMITS,
    OLDEST_TRANSFORMERS,
    RUNTIMES,
    TRANSFORMERS,
    Limit,
    Runtime,
)

STATUS_HEADER = ("Runtime", "Versions", "Result", "Reason")


@dataclass(frozen=True)
class RuntimeStatus:
    """What some releases of a runtime do with a model. Its field names are JSON keys."""

    runtime: str
    versions: str
    result: str
    """'correct', 'cannot load', 'wrong', or 'not tested' if no limit is known either."""
    reason: str | None = None
    """For a limit, the rest of a sentence whose subject is the runtime."""
    evidence: str | None = None
    """'measured' or 'read in source'."""
    fixed_in: str | None = None

    @property
    def cells(self) -> tuple[str, str, str, str]:
        """Its row in a table with `STATUS_HEADER`."""
        reason = f"It {self.reason} ({self.evidence})." if self.reason else ""
        return (self.runtime, self.versions, self.result, reason)


def find_limits(config: Config, runtime: str) -> list[Limit]:
    """Return the limits that a runtime has for a model.

    Args:
        config: The model's config as its family writes it, with every key present.
        runtime: The runtime's name.
    """
    limits = []
    for limit in LIMITS:
        is_relevant = limit.runtime == runtime and config["model_type"] in limit.model_types
        if is_relevant and limit.applies(config):
            limits.append(limit)
    # If no release can load the model, then none gives wrong outputs for it.
    blocking = [limit for limit in limits if limit.effect == "cannot load" and not limit.fixed_in]
    return blocking or limits


def is_fixed(limit: Limit, version: str) -> bool:
    """Return whether this release of the runtime is known to be free of the limit."""
    try:
        return limit.fixed_in is not None and Version(version) >= Version(limit.fixed_in)
    except InvalidVersion:
        return False


def needed_transformers(config: Config) -> str:
    """Return the oldest release of transformers that is known to run the model correctly."""
    return _last_fix(find_limits(config, TRANSFORMERS)) or OLDEST_TRANSFORMERS


def runtime_warnings(config: Config) -> list[str]:
    """Return a sentence for each way in which a runtime would load the model and be wrong."""
    warnings = []
    for runtime in RUNTIMES:
        for limit in find_limits(config, runtime.name):
            if limit.effect == "wrong":
                warnings.append(
                    f"{limit.runtime} {limit.reason}, so it would load this model and give wrong "
                    f"outputs (versions: {limit.versions})."
                )
    return warnings


def runtime_statuses(config: Config) -> list[RuntimeStatus]:
    """Return what each runtime does with the model: its limits, and its releases without any."""
    statuses = []
    for runtime in RUNTIMES:
        if runtime.only_for not in (None, config["model_type"]):
            continue
        limits = find_limits(config, runtime.name)
        if all(limit.fixed_in for limit in limits):
            statuses.append(_status_without_limits(runtime, config, limits))
        for limit in limits:
            status = RuntimeStatus(
                runtime=limit.runtime,
                versions=limit.versions,
                result=limit.effect,
                reason=limit.reason,
                evidence=limit.evidence,
                fixed_in=limit.fixed_in,
            )
            statuses.append(status)
    return statuses


def _status_without_limits(runtime: Runtime, config: Config, limits: list[Limit]) -> RuntimeStatus:
    """Return the status of the releases in which all of the model's `limits` are fixed."""
    first = needed_transformers(config) if runtime.name == TRANSFORMERS else _last_fix(limits)
    versions = f"{first} or later" if first else ""
    tested = runtime.tested_version
    if (
        tested
        and config["model_type"] in runtime.tested_types
        and all(is_fixed(limit, tested) for limit in limits)
    ):
        return RuntimeStatus(runtime.name, versions or tested, "correct", evidence="measured")
    return RuntimeStatus(runtime.name, versions, "not tested")


def _last_fix(limits: list[Limit]) -> str | None:
    fixes = [limit.fixed_in for limit in limits if limit.fixed_in]
    return max(fixes, key=Version) if fixes else None
