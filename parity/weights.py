"""Are the loaded weights exactly the source's, as the export's dtype rounds them?"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from olmo_hybrid.checkpoint.errors import listed
from olmo_hybrid.checkpoint.tensors import StoredTensor
from olmo_hybrid.convert.family import FINAL_NORM, HEAD
from olmo_hybrid.convert.hf_model import layer_of
from olmo_hybrid.convert.links import Change, Link
from olmo_hybrid_ref.reference import Rounding

from .export_model import ExportModel
from .findings import Diagnosis
from .report import Report


def roundings(
    links: list[Link], dtypes: dict[str, np.dtype], otherwise: np.dtype
) -> dict[str, Rounding]:
    """How each native tensor is rounded on its way into the export."""
    return {
        link.source.name: Rounding(dtypes.get(link.target.name, otherwise), link.change.shift)
        for link in links
    }


def precision(tensor: StoredTensor, usual: np.dtype) -> np.dtype:
    """The dtype that a tensor of the export was rounded to.

    transformers widens `A_log` as it loads a bfloat16 model, and saves it wide but still rounded.
    """
    if tensor.dtype != usual and len(tensor.shape) == 1 and tensor.nbytes:
        values = tensor.read_all().astype(np.float32)
        with np.errstate(over="ignore"):
            if np.array_equal(values.astype(usual).astype(np.float32), values):
                return min(usual, tensor.dtype, key=lambda dtype: dtype.itemsize)
    return tensor.dtype


def changed(change: Change, values: Tensor) -> Tensor:
    if change == Change():
        return values
    return torch.from_numpy(change.apply(values.cpu().numpy())).to(values.device)


def identical(ours: Tensor, theirs: Tensor) -> bool:
    if ours.is_cuda:
        return torch.equal(ours, theirs)
    # numpy compares with vector instructions, several times faster than torch.equal.
    return all(
        np.array_equal(a.numpy(), b.numpy())
        for a, b in zip(ours.split(256), theirs.split(256), strict=True)
    )


class WeightCheck:
    def __init__(self, links: list[Link], export: ExportModel, report: Report) -> None:
        self._export, self._report = export, report
        self._links: dict[int | None, list[Link]] = defaultdict(list)
        for link in links:
            self._links[link.layer].append(link)
        self._bad_rows: dict[str, list[int]] = defaultdict(list)

    def links(self, layer: int) -> list[Link]:
        return self._links[layer]

    def differing(
        self, layer: int, source: dict[str, Tensor], loaded: dict[str, Tensor]
    ) -> list[str]:
        """The export's tensors of one layer that are absent, misshapen or not the source's."""
        names: dict[str, None] = {}
        for link in self._links[layer]:
            ours, theirs = link.source, loaded.get(link.target.name)
            wanted = source[ours.name][ours.start : ours.stop]
            if theirs is not None and theirs.shape == link.target.shape:
                # Compared as the model uses them: taking a shift off again would round.
                rows = changed(link.change.inverse(), theirs[link.target.start : link.target.stop])
                if identical(wanted, rows.reshape(wanted.shape)):
                    continue
            names[link.target.name] = None
        return list(names)

    def expected(self, layer: int, name: str, source: dict[str, Tensor]) -> Tensor:
        links = [link for link in self._links[layer] if link.target.name == name]
        pieces = [
            changed(link.change, source[link.source.name][link.source.start : link.source.stop])
            for link in links
        ]
        return torch.cat(pieces).reshape(links[0].target.shape)

    def watch(self, name: str, start: int, rows: Tensor) -> None:
        """Check a band of the embeddings, the final norm or the head as the reference reads it."""
        for link in self._links[None]:
            if link.source.name == name:
                # A tied head is checked as loaded, since transformers may or may not have tied it.
                target = HEAD if name == "lm_head.w_out.weight" else link.target.name
                theirs = changed(
                    link.change.inverse(), self._export.rows(target, start, start + len(rows))
                )
                ours = rows[: len(theirs)]
                if not identical(ours, theirs):
                    unequal = (ours != theirs).reshape(len(ours), -1).any(-1)
                    self._bad_rows[target] += (start + unequal.nonzero().flatten()).tolist()

    def finish(self, source_names: Iterable[str]) -> None:
        report = self._report
        report.ran.add("weights")
        placed = {link.source.name for links in self._links.values() for link in links}
        for name in sorted(set(source_names) - placed):
            report.fail(
                "weights", layer_of(name), name, f"the source's {name} has no place in the export"
            )
        for name, rows in self._bad_rows.items():
            unit = "values" if name == FINAL_NORM else "rows"
            message = (
                f"{name} differs from the source's in {len(rows):,} of its {unit} "
                f"({listed(map(str, rows), 4)})"
            )
            report.fail("weights", None, name, message)
            model = self._export.model
            if (
                name == HEAD
                and model.lm_head.weight is model.model.embed_tokens.weight
                and len(self._bad_rows) == 1
            ):
                fix = "Set tie_word_embeddings to false, and store the source's head."
                report.diagnoses.append(
                    Diagnosis(None, "tied embeddings", "the head is the embeddings", fix)
                )
            else:
                report.diagnoses.append(
                    Diagnosis(None, "damaged tensor", message, "Convert the source again.")
                )
