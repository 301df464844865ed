"""An emulated `cuda:0` for a CPU build of torch.

All values stay in CPU memory. A tensor counts as being on the GPU if its storage is marked, and
operations raise the errors that they would raise if the two devices were real.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from olmo_hybrid_ref.masks import RowMask

NAME = "emulated GPU"
_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_thread = threading.local()


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_emulated")


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _mark(result):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if not tensor.is_meta:
                tensor.untyped_storage().is_emulated = True
    return result


def _names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Operators(TorchDispatchMode):
    """Refuses operands on both devices, and puts results on the device of their operands."""

    def __init__(self):
        super().__init__()
        self.creates_on_gpu = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        operands = _tensors(args, kwargs)
        uses_gpu = any(is_on_gpu(operand) for operand in operands)
        if name == "copy_":
            return operator(*args, **kwargs)
        if name == "histc" and uses_gpu:
            # Only the GPU's kernel takes integers.
            return _mark(operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype))
        if uses_gpu:
            # A GPU tensor takes indices from the CPU, and any operator takes scalars from there.
            checked = _tensors(args[0], args[2:]) if name in _INDEXING else operands
            if any(operand.dim() > 0 and not is_on_gpu(operand) for operand in checked):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        result = operator(*args, **kwargs)
        if uses_gpu or (self.creates_on_gpu and not operands):
            _mark(result)
        return result


class _Functions(TorchFunctionMode):
    """Answers questions about devices, and carries out transfers as copies."""

    def __init__(self, operators):
        super().__init__()
        self._operators = operators

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if isinstance(kwargs.get("attn_mask"), RowMask):
            # A mode is off while it handles a call, but the mask's own handler makes GPU tensors.
            with _Functions(self._operators):
                return RowMask.__torch_function__(function, types, args, kwargs)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return _transfer(name, args[0], args[1:], kwargs)
        uses_gpu = any(is_on_gpu(tensor) for tensor in _tensors(args, kwargs))
        if uses_gpu and name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _PROPERTIES:
                return _PROPERTIES[attribute]
        if uses_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if _names_gpu(kwargs.get("device")):
            result = function(*args, **kwargs | {"device": "cpu"})
            # These two may share the storage of their argument.
            return _mark(result.clone() if name in ("as_tensor", "asarray") else result)

        # Functions such as `one_hot` make tensors of their own, on their argument's device.
        self._operators.creates_on_gpu = uses_gpu and kwargs.get("device") is None
        try:
            result = function(*args, **kwargs)
        finally:
            self._operators.creates_on_gpu = False
        return _mark(result) if uses_gpu and name == "new_tensor" else result


def _transfer(method, tensor, args, kwargs):
    """Do what `Tensor.to`, `cpu`, `cuda` or `type_as` would do."""
    to_gpu = {"cpu": False, "cuda": True}.get(method, is_on_gpu(tensor))
    dtype = tensor.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            to_gpu = is_on_gpu(value)
            dtype = value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, str | torch.device):
            if str(value) == "meta":
                return tensor.to(*args, **kwargs)
            to_gpu = _names_gpu(value)
    if tensor.is_meta or to_gpu == is_on_gpu(tensor):
        return tensor.to(dtype, copy=kwargs.get("copy", False))
    moved = tensor.to(dtype, copy=True)
    if to_gpu:
        return _mark(moved)
    del moved.untyped_storage().is_emulated
    return moved


@contextmanager
def _in_this_thread():
    _thread.operators = _Operators()
    with _thread.operators, _Functions(_thread.operators):
        yield


@contextmanager
def emulated_gpu():
    """Give torch one GPU within this block, also in the threads that it starts."""
    run_thread = threading.Thread.run
    run_backward = torch.autograd._engine_run_backward

    def run_with_gpu(thread):
        with _in_this_thread():
            run_thread(thread)

    def run_backward_with_gpu(*args, **kwargs):
        # The mode is off while it handles `torch.autograd.grad`, but hooks need it.
        with _Functions(_thread.operators):
            return run_backward(*args, **kwargs)

    with (
        patch.object(torch.autograd, "_engine_run_backward", run_backward_with_gpu),
        # Checkpointing reads the device of saved tensors while the mode is off, and again later.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size),
        patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        patch.object(threading.Thread, "run", run_with_gpu),
        patch.object(torch.cuda, "device_count", return_value=1),
        patch.object(torch.cuda, "get_device_name", return_value=NAME),
        _in_this_thread(),
    ):
        yield
