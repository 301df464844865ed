"""Run one layer of a loaded export, and read or override its settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from olmo_hybrid.convert.families.modules import ModuleSpec
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.parts import ROLES
from olmo_hybrid.parity.failures import ModelRunError, errors_blame_model
from olmo_hybrid.parity.runners.backward import BackwardPass
from olmo_hybrid.parity.runners.base import (
    LayerOutput,
    LayerRunner,
    Settings,
    Weights,
)
from olmo_hybrid.parity.runners.routing import RoutingRecorder
from olmo_hybrid.parity.runners.transformers import patches
from olmo_hybrid.parity.runners.transformers.overrides import SETTING_OVERRIDES, SettingOverride
from olmo_hybrid.parity.runners.transformers.weights import ExportWeights
from olmo_hybrid.parity.runners.weights import LazyWeights
from olmo_hybrid_ref.hooks import RoutingOverride, recording
from olmo_hybrid_ref.patches import olmo3moe_on_cpu, override_routing

CANNOT_RUN = "transformers cannot run it"


class _Sublayer(NamedTuple):
    """A layer's mixer or MLP, with the family's description of it."""

    spec: ModuleSpec
    module: nn.Module


class TransformersLayer(LayerRunner):
    """One decoder layer, while its weights are in float32."""

    weights: Weights
    """By their full names, as released models store them."""

    def __init__(
        self,
        model: Any,
        export: HfModel,
        export_weights: ExportWeights,
        index: int,
        call: patches.LayerCall,
        upcast_weights: dict[str, Tensor],
    ) -> None:
        """
        Args:
            model: The loaded model.
            export: The export that it was loaded from.
            export_weights: The weights of the whole model. Experts are read from these.
            index: The layer's index.
            call: The arguments that the model gives this layer.
            upcast_weights: Views of all the layer's weights, apart from the experts'.
        """
        self.index = index
        self.prefix = f"model.layers.{index}."
        self._layer = model.model.layers[index]
        self._config = model.config
        self._export = export
        self._export_weights = export_weights
        self._call = call
        self._upcast_weights = upcast_weights
        self._substitute_weights: Weights = {}

        self._expert_shapes = {
            name: shape
            for name, shape in export_weights.expert_shapes.items()
            if name.startswith(self.prefix)
        }
        self.shapes = {name: tuple(weight.shape) for name, weight in upcast_weights.items()}
        self.shapes.update(self._expert_shapes)
        self.weights = LazyWeights(self.shapes, self._get_weight)

        family = export.family
        children = dict(self._layer.named_children())
        self._sublayers: dict[str, _Sublayer] = {}
        for part_class, spec in family.weights.modules.items():
            if type(children.get(spec.path)).__name__.endswith(spec.class_suffix):
                self._sublayers[ROLES[part_class]] = _Sublayer(spec, children[spec.path])
        self.module = self._layer
        self.sublayers = {role: sublayer.module for role, sublayer in self._sublayers.items()}
        # One norm order may use a subset of another's norms, so take the one that uses the most.
        norms = family.weights.layer_norms()
        possible = [order for order, names in norms.items() if set(names) <= children.keys()]
        self._norm_order = max(possible, key=lambda order: len(norms[order]))
        self._norm_names = norms[self._norm_order]

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        with self._patched(routing_override) as recorder, recording(self.sublayers) as outputs:
            outputs["layer"] = self._forward(hidden)
        by_role = {}
        for role, output in outputs.items():
            by_role[role] = output[0] if isinstance(output, tuple) else output
        return LayerOutput.from_roles(by_role, recorder.routing)

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        modules = {}
        for name, module in self._layer.named_modules(prefix=self.prefix.rstrip(".")):
            # An expert sees only its own tokens, so its output cannot be compared.
            if f"{name}.weight" not in self._expert_shapes:
                modules[name] = module
        mixer = self._sublayers["mixer"]
        with self._patched(routing_override), recording(modules) as outputs, ExitStack() as stack:
            if mixer.spec.convolution:
                keep = partial(self._keep_convolution, outputs)
                stack.enter_context(
                    patches.record_function(mixer.module, mixer.spec.convolution, keep)
                )
            self._forward(hidden)
        for name, module in modules.items():
            if isinstance(module, nn.Conv1d) and isinstance(outputs.get(name), tuple):
                # Our convolutions also return their next state.
                outputs[name] = outputs[name][0]
        return {name: output for name, output in outputs.items() if isinstance(output, Tensor)}

    def called_as(self, call: patches.LayerCall) -> "TransformersLayer":
        """Return this loaded layer with the masks and the positions of another forward pass."""
        layer = copy(self)
        layer._call = call
        return layer

    def backward(
        self,
        hidden: Tensor,
        output_gradient: Tensor,
        backward: BackwardPass,
        routing_override: RoutingOverride | None,
    ) -> Tensor | None:
        def report(names: list[str], gradient: Tensor) -> None:
            for name, part in zip(names, gradient.chunk(len(names)), strict=True):
                backward.sink(name, part, 0)

        def read_expert(names: list[str]) -> Tensor:
            return backward.streamed(partial(self._read_expert, names), partial(report, names))

        parameters = self._layer.named_parameters(self.prefix.rstrip("."))
        split = self._export_weights.split_fused
        with self._patched(routing_override, read_expert), backward.streaming():
            return backward.run(self._forward, hidden, output_gradient, parameters, split=split)

    @cached_property
    def settings(self) -> Settings:  # type: ignore[override]
        settings = {"norm_order": f"{self._norm_order}-norm"}
        for sublayer in self._sublayers.values():
            settings.update(sublayer.spec.fixed)
        for key, setting in self._overrides.items():
            settings[key] = setting.read()
        return settings

    @property
    def head_dim(self) -> int:
        """The size of an attention head, or 0 in a layer to which RoPE cannot apply."""
        return self._overrides["rope"].attribute if "rope" in self._overrides else 0

    @contextmanager
    def using(self, settings: Settings, weights: Weights) -> Iterator[None]:
        """Run with other settings and weights for the length of a `with` block."""
        # Copy them first, since the new values may be views of the weights that they replace.
        copies = {name: weights[name].clone() for name in weights if name in self._upcast_weights}
        with ExitStack() as stack:
            for name, values in copies.items():
                weight = self._upcast_weights[name]
                stack.callback(weight.copy_, weight.clone())
                weight.copy_(values)
            for key, value in settings.items():
                stack.enter_context(self._override_setting(key, value))
            self._substitute_weights = weights
            try:
                yield
            finally:
                self._substitute_weights = {}

    @contextmanager
    def _override_setting(self, key: str, value: Any) -> Iterator[None]:
        if key in self._overrides:
            with self._overrides[key].override(value):
                yield
        elif key == "norm_order" and "peri-norm" not in (value, self.settings[key]):
            with ExitStack() as stack:
                for norm_name, role in zip(self._norm_names, ("mixer", "mlp"), strict=True):
                    norm = self._layer.get_submodule(norm_name)
                    module = self._sublayers[role].module
                    stack.enter_context(patches.move_norm(norm, module, after=value == "post-norm"))
                yield
        else:
            raise ModelRunError(f"its {key} cannot be changed", self.index)

    @cached_property
    def _overrides(self) -> dict[str, SettingOverride]:
        """The settings that this layer's attributes hold, by key."""
        overrides = {"norm_eps": self._make_override("norm_eps", self._layer, self._norm_names)}
        for spec, module in self._sublayers.values():
            for key, paths in spec.setting_attributes.items():
                # An optional norm that the layer does not have has no epsilon.
                if key.endswith("_eps") and attrgetter(paths[0])(module) is None:
                    continue
                overrides[key] = self._make_override(key, module, paths)
        return overrides

    def _make_override(
        self, key: str, module: nn.Module, paths: tuple[str, ...]
    ) -> SettingOverride:
        if key.endswith("_eps"):
            # The paths of an epsilon name the norms that have it.
            family = self._export.family
            attribute = family.loading.eps_attributes.get(key, "variance_epsilon")
            paths = tuple(f"{path}.{attribute}" for path in paths)
        override_class = SETTING_OVERRIDES.get(key, SettingOverride)
        return override_class(module, paths, self._call, self._config)

    def _read_expert(self, names: list[str]) -> Tensor:
        weights = [self.weights[name] for name in names]
        return weights[0] if len(weights) == 1 else torch.cat(weights)

    def _get_weight(self, name: str) -> Tensor:
        if name in self._upcast_weights:
            return self._upcast_weights[name]
        if name in self._substitute_weights:
            return self._substitute_weights[name]
        stored = self._export_weights.stored.get(name)
        if stored and stored.shape == self.shapes[name]:
            return self._export_weights.read_stored(name)
        # The load check has already reported this expert's weight as missing or misshapen.
        return self._call.hidden.new_zeros(self.shapes[name])

    def _keep_convolution(self, outputs: dict[str, Any], convolved: Tensor) -> None:
        """Record the output of the fused convolution, and that of its q, k and v parts."""
        path = f"{self.prefix}{self._sublayers['mixer'].spec.path}.conv1d"
        outputs[path] = convolved.mT
        fusion = self._export_weights.fusion
        names = fusion.groups.get(f"{path}.weight", [])
        num_channels = [fusion.shapes[name][0] for name in names]
        if sum(num_channels) == convolved.shape[1]:
            for name, output in zip(names, convolved.mT.split(num_channels, -1), strict=True):
                outputs[name.removesuffix(".weight")] = output

    @contextmanager
    def _patched(
        self,
        routing_override: RoutingOverride | None,
        read_expert: patches.ReadWeights | None = None,
    ) -> Iterator[RoutingRecorder]:
        """Apply the patches that the layer needs to run exactly, and in little memory."""
        recorder = RoutingRecorder(routing_override)
        with ExitStack() as stack:
            for spec, module in self._sublayers.values():
                stack.enter_context(patches.use_torch_kernels(module, spec.kernels))
                if spec.window_method:
                    stack.enter_context(patches.lazy_window_mask(module, spec.window_method))
                if spec.router:
                    router = module.get_submodule(spec.router)
                    stack.enter_context(override_routing(router, recorder))
                if spec.experts:
                    experts = module.get_submodule(spec.experts)
                    path = f"{self.prefix}{spec.path}.{spec.experts}"
                    fused = self._export_weights.fused_experts(path)
                    read = read_expert or self._read_expert
                    stack.enter_context(patches.stream_experts(experts, path, fused, read))
            if self._export.is_upstream:
                stack.enter_context(olmo3moe_on_cpu())
            yield recorder

    def _forward(self, hidden: Tensor) -> Tensor:
        with errors_blame_model(CANNOT_RUN, self.index):
            return self._layer(hidden, **self._call.kwargs)
