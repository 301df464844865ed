"""The `convert` command.

This is the only module in the package that imports `parity`, which `convert(parity=True)` needs.
Other modules must use `convert.export` and not this one, or the two packages would form a cycle.
"""

from dataclasses import replace

from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.options import keyword_options
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.export import export_destination, plan_export
from olmo_hybrid.convert.options import ConvertOptions
from olmo_hybrid.convert.source import open_model
from olmo_hybrid.convert.weights.plan import Plan


@keyword_options(ConvertOptions)
def convert(source: Location, out: Location, options: ConvertOptions) -> Plan:
    """Write an OLMo-core checkpoint as a Hugging Face model. Bad input raises `Refusal`.

    With `parity=True`, the result's `report` says whether the export passed. With `dry_run=True`,
    only metadata is read and nothing is written.

    Args:
        source: A step folder, its `model_and_optim` or an unsharded model, as a path or a URL.
        out: The folder to write.
    """
    if options.parity:
        require_olmo_core()
    model = open_model(source, only="native", config=options.config)
    checkpoint = model.checkpoint
    destination = export_destination(out, checkpoint, overwrite=options.overwrite)
    plan = plan_export(model, options)
    if options.dry_run:
        return plan
    if not options.parity:
        plan.write(destination, options.progress)
        return plan

    from olmo_hybrid.parity.check_parity import check_converted

    # A remote checkpoint is downloaded once, for both the conversion and the check.
    with checkpoint.saved.read_once(destination.path, plan.nbytes):
        plan.write(destination, options.progress)
        report = check_converted(checkpoint, destination.path, options.progress)
    return replace(plan, report=report)
