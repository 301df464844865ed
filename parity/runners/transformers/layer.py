"""One layer of the loaded export, with its weights widened to float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, cast
from unittest.mock import patch

from torch import Tensor, nn

from olmo_hybrid.convert.families.modules import ModuleSpec
from olmo_hybrid.convert.parts import ROLES
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.runners.base import (
    LayerOutput,
    LayerRunner,
    Settings,
    Weights,
)
from olmo_hybrid.parity.runners.lazy import LazyWeights
from olmo_hybrid.parity.runners.routing import RoutingRecorder
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.overrides import SETTING_OVERRIDES, SettingOverride
from olmo_hybrid_ref.hooks import recording
from olmo_hybrid_ref.router_replay import RoutingOverride, override_routing

if TYPE_CHECKING:
    from olmo_hybrid.parity.runners.transformers.runner import TransformersRunner

CANNOT_RUN = "transformers cannot run it"


class TransformersLayer(LayerRunner):
    weights: Weights
    """By their names in the released layout."""

    def __init__(
        self, export: "TransformersRunner", index: int, call: patches.Call, held: dict[str, Tensor]
    ) -> None:
        """`held` are views of all the weights but the experts', which are read as they are used."""
        self.index, self.prefix, family = index, f"model.layers.{index}.", export.family
        self._layer, self._config = export.model.model.layers[index], export.model.config
        self._family, self._fusion, self._call, self._export = family, export.fusion, call, export
        self._held, self._substitutes = held, cast(Weights, {})
        self.experts = {n: s for n, s in export.expert_shapes.items() if n.startswith(self.prefix)}
        self.shapes = {name: tuple(weight.shape) for name, weight in held.items()} | self.experts
        self.weights = LazyWeights(self.shapes, self._weight)
        children = dict(self._layer.named_children())
        self._parts: dict[str, tuple[ModuleSpec, nn.Module]] = {
            ROLES[kind]: (module, children[module.path])
            for kind, module in family.modules.items()
            if type(children.get(module.path)).__name__.endswith(module.class_suffix)
        }
        present = (item for item in family.norms.items() if children.keys() >= set(item[1]))
        self._order, self._norms = max(present, key=lambda item: len(item[1]))

    def _weight(self, name: str) -> Tensor:
        if name in self._held:
            return self._held[name]
        if name in self._substitutes:
            return self._substitutes[name]
        stored = self._export.stored.get(name)
        if stored and stored.shape == self.shapes[name]:
            return self._export.read_stored(name)
        return self._call.hidden.new_zeros(self.shapes[name])

    @cached_property
    def settings(self) -> Settings:  # type: ignore[override]
        settings = {"norm_order": f"{self._order}-norm"}
        for module, _ in self._parts.values():
            settings |= module.fixed
        return settings | {key: knob.read() for key, knob in self._knobs.items()}

    @property
    def head_dim(self) -> int:
        """Zero in a layer that RoPE cannot turn."""
        return SettingOverride.read(self._knobs["rope"]) if "rope" in self._knobs else 0

    @cached_property
    def _knobs(self) -> dict[str, SettingOverride]:
        owners = [(self._layer, {"norm_eps": self._norms})]
        owners += [(part, module.setting_attributes) for module, part in self._parts.values()]
        setting_attributes = {}
        for owner, declared in owners:
            for key, paths in declared.items():
                if key.endswith("_eps"):
                    attribute = self._family.eps_attributes.get(key, "variance_epsilon")
                    paths = tuple(f"{path}.{attribute}" for path in paths)
                setting_attributes[key] = SETTING_OVERRIDES.get(key, SettingOverride)(
                    owner, paths, self._call, self._config
                )
        return setting_attributes

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        with self._running(routing_override) as watch:
            parts = {role: part for role, (_, part) in self._parts.items()}
            with recording(parts) as outputs:
                outputs["layer"] = self._forward(hidden)
        values = {role: out[0] if isinstance(out, tuple) else out for role, out in outputs.items()}
        return LayerOutput.from_roles(values, watch.routing)

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        module, mixer = self._parts["mixer"]
        every = self._layer.named_modules(prefix=self.prefix.rstrip("."))
        # An expert sees only its own tokens.
        modules = {name: module for name, module in every if f"{name}.weight" not in self.experts}
        with self._running(routing_override), recording(modules) as outputs, ExitStack() as stack:

            def see(convolved: Tensor) -> None:
                fused = f"{self.prefix}{module.path}.conv1d.weight"
                outputs[fused.removesuffix(".weight")] = convolved.mT
                names = self._fusion.groups.get(fused, [])
                rows = [self._fusion.shapes[name][0] for name in names]
                if sum(rows) == convolved.shape[1]:
                    for name, part in zip(names, convolved.mT.split(rows, -1), strict=True):
                        outputs[name.removesuffix(".weight")] = part

            if module.convolution:
                stack.enter_context(patches.watching_function(mixer, module.convolution, see))
            self._forward(hidden)
        return {name: output for name, output in outputs.items() if isinstance(output, Tensor)}

    @contextmanager
    def using(self, settings: Settings, weights: Weights) -> Iterator[None]:
        """Run with other settings and weights for the length of a block."""
        with ExitStack() as stack:
            # Copied first, since the new values may be views of the weights that they replace.
            for name, values in {n: weights[n].clone() for n in weights if n in self._held}.items():
                stack.callback(self._held[name].copy_, self._held[name].clone())
                self._held[name].copy_(values)
            stack.enter_context(patch.object(self, "_substitutes", weights))
            for key, value in settings.items():
                if key in self._knobs:
                    stack.enter_context(self._knobs[key].turned(value))
                elif key == "norm_order" and "peri-norm" not in (value, self.settings[key]):
                    for norm, (_, part) in zip(
                        self._norms, (self._parts["mixer"], self._parts["mlp"]), strict=True
                    ):
                        norm_module, after = self._layer.get_submodule(norm), value == "post-norm"
                        stack.enter_context(patches.norm_moved(norm_module, part, after=after))
                else:
                    raise ModelRunError(f"its {key} cannot be changed", self.index)
            yield

    @contextmanager
    def _running(self, routing_override: RoutingOverride | None) -> Iterator[RoutingRecorder]:
        watch = RoutingRecorder(routing_override)
        with ExitStack() as stack:
            for module, part in self._parts.values():
                stack.enter_context(patches.plain_kernels(part, module))
                if module.narrowing:
                    stack.enter_context(patches.window_in_rows(part, module.narrowing))
                if module.router:
                    stack.enter_context(override_routing(part.get_submodule(module.router), watch))
                if module.experts:
                    path = f"{self.prefix}{module.path}.{module.experts}"
                    fused = self._export.fused_experts(path)
                    stack.enter_context(
                        patches.experts_streamed(
                            part.get_submodule(module.experts), path, fused, self.weights
                        )
                    )
            stack.enter_context(self._export.stand_ins())
            yield watch

    def _forward(self, hidden: Tensor) -> Tensor:
        with errors_blame_model(CANNOT_RUN, self.index):
            return self._layer(hidden, **self._call.kwargs)
