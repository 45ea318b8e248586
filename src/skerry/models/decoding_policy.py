"""The embedded engine's copy of the policy."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from skerry.kernels.choice import NAMES, Kernels
from skerry.models.frozen_projections import FusedProjection, PackedProjection, frozen_projection
from skerry.models.loading import ModelSpec
from skerry.models.matrices import Matrices
from skerry.models.policy import Policy
from skerry.models.projections import Projection

HEAD_PIECE_ROWS = 2048  # pieces fit in the memory that the trainer has freed, where the whole would come on top of it


class DecodingPolicy(Policy):
    """A policy that only samples. Its matrices are stored in the compute type, and laid out for decoding.

    With an adapter they are not laid out anew, since the trainer may have `lent` them.
    """

    _is_checked = False  # it is checked in fp32 first, like any policy
    _head: FusedProjection | None = None

    def __init__(self, spec: ModelSpec, lent: Matrices | None = None) -> None:
        super().__init__(replace(spec, is_frozen=True), lent)
        self._plain_head_forward = self.model.get_output_embeddings().forward
        self._is_checked = True
        self.use_kernels(self.kernels)

    def use_kernels(self, kernels: Kernels) -> None:
        super().use_kernels(kernels)
        if not self._is_checked:
            return
        head = self.model.get_output_embeddings()
        self._head = None
        if kernels.fuses_layers and self._logit_transform is not None:
            self._head = frozen_projection([head], kernels, self.adapter is not None, HEAD_PIECE_ROWS)
        head.forward = self._head.linear if self._head else self._plain_head_forward

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], lent: bool) -> None:
        """Replace some of the weights. `lent` tensors stay in their owner's memory anyway, so they need no copy."""
        packed = (projection for projection in self._fused_projections() if isinstance(projection, PackedProjection))
        only_read_packed = {id(linear.weight) for projection in packed for linear in projection.linears}
        for name, tensor in weights:
            parameter = self.model.get_parameter(name)
            if parameter.shape != tensor.shape:
                raise ValueError(f"{name} has shape {list(parameter.shape)}, not {list(tensor.shape)}")
            if lent and id(parameter) in only_read_packed:
                parameter.data = tensor  # packing converts it, so no other copy in the compute type is needed
            else:
                parameter.data = tensor.to(parameter, copy=not lent)
            if self.vision:
                self.vision.notice_change(parameter)
        self.free_derived_weights()

    def free_derived_weights(self) -> None:
        """Free the fused and packed matrices. The next forward makes them again."""
        for projection in self._fused_projections():
            projection.free()

    def _fused_projections(self) -> list[FusedProjection]:
        return [each for each in [*self._projections, self._head] if isinstance(each, FusedProjection)]

    def _make_projection(self, linears: list[nn.Linear]) -> Projection:
        if not self._is_checked:
            return Projection(linears)
        return frozen_projection(linears, self.kernels, self.adapter is not None)

    def _describe_head(self) -> Iterator[str]:
        if self.shares_prefixes:
            yield f"decoding attention: {NAMES[self.kernels.decode_attention]}"
        if self._projections:
            is_unpacked = self.adapter and self.kernels.decode_matmul == "onednn"
            yield f"matrix products: {NAMES['torch' if is_unpacked else self.kernels.decode_matmul]}"
