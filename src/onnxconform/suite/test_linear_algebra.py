"""Products of vectors and matrices."""

from __future__ import annotations

import torch
from torch import linalg, nn, randn, tensor

from onnxconform.suite.support import Conform, Function, each, min_opset, since

Shape = tuple[int, ...]


class TestLinearAlgebra:
    @each(
        "shape, bias",
        matrix=((3, 4), True),
        without_bias=((3, 4), False),
        vector=((4,), True),
        batch=((2, 3, 4), True),
    )
    def test_linear_layer(self, conform: Conform, shape: Shape, bias: bool) -> None:
        conform(nn.Linear(4, 5, bias=bias), randn(shape))

    def test_linear_with_dynamic_batch(self, conform: Conform) -> None:
        args = (randn(2, 3, 4), randn(5, 4), randn(5))
        conform(
            lambda x, weight, bias: nn.functional.linear(x, weight, bias),
            args,
            dynamic_axes={"x": {0: "batch", 1: "length"}},
        )

    def test_bilinear_layer(self, conform: Conform) -> None:
        conform(nn.Bilinear(3, 4, 5), (randn(2, 3), randn(2, 4)))

    @each(
        "multiply",
        mm=lambda a, b, c: a.mm(b),
        mm_then_add=lambda a, b, c: a.mm(b) + c,
        addmm=lambda a, b, c: c.addmm(a, b),
        addmm_scaled=lambda a, b, c: c.addmm(a, b, beta=-0.5, alpha=2.5),
        addmm_only_alpha=lambda a, b, c: c.addmm(a, b, alpha=2.5),
        addmm_only_beta=lambda a, b, c: c.addmm(a, b, beta=-0.5),
        addmm_of_a_column=lambda a, b, c: c[:, :1].addmm(a, b),
        addmm_transposed=lambda a, b, c: c.t().addmm(b.t(), a.t()),
        addmv_scaled=lambda a, b, c: c[:, 0].addmv(a, b[:, 0], beta=-0.5, alpha=2.5),
    )
    def test_matrix_product(self, conform: Conform, multiply: Function) -> None:
        conform(multiply, (randn(3, 4), randn(4, 5), randn(3, 5)))

    @each(
        "multiply",
        addmm=lambda a, b, c: c.addmm(a, b, beta=0),
        baddbmm=lambda a, b, c: c.baddbmm(a[None], b[None], beta=0),
    )
    def test_beta_zero_ignores_nan(self, conform: Conform, multiply: Function) -> None:
        conform(multiply, (randn(3, 4), randn(4, 2), tensor([float("nan"), 1.0])))

    @each(
        "left, right",
        vectors=((4,), (4,)),
        matrix_and_vector=((3, 4), (4,)),
        vector_and_batch=((4,), (2, 4, 5)),
        broadcast_batches=((2, 1, 3, 4), (3, 4, 5)),
        empty_inner_axis=((3, 0), (0, 2)),
    )
    def test_matmul_shapes(self, conform: Conform, left: Shape, right: Shape) -> None:
        conform(torch.matmul, (randn(left), randn(right)))

    @each(
        "multiply",
        matrix=lambda a, b: a.t() @ b,
        vector=lambda a, b: a.t() @ b[:, 0],
    )
    def test_matmul_of_transposed_matrix(self, conform: Conform, multiply: Function) -> None:
        conform(multiply, (randn(2, 3), randn(2, 4)))

    @each("dtype", float16=torch.float16, float64=torch.float64)
    def test_matmul_in_dtype(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(torch.matmul, (randn(3, 4, dtype=dtype), randn(4, 2, dtype=dtype)))

    @min_opset(9)
    @each(
        "multiply, dtype",
        matmul_int32=(torch.matmul, torch.int32),
        matmul_int64=(torch.matmul, torch.int64),
        mm_int64=(torch.mm, torch.int64),
    )
    def test_product_of_integers(
        self, conform: Conform, multiply: Function, dtype: torch.dtype
    ) -> None:
        a = tensor([[torch.iinfo(dtype).max // 8, 1], [-2, 5]], dtype=dtype)
        conform(multiply, (a, tensor([[3, 0, -1], [2, 7, 4]], dtype=dtype)))

    @each(
        "multiply",
        bmm=lambda a, b, c: a.bmm(b),
        baddbmm=lambda a, b, c: c.baddbmm(a, b),
        baddbmm_only_alpha=lambda a, b, c: c.baddbmm(a, b, alpha=2.5),
        baddbmm_only_beta=lambda a, b, c: c.baddbmm(a, b, beta=-0.5),
        baddbmm_scaled=lambda a, b, c: c[0].baddbmm(a, b, beta=-0.5, alpha=2.5),
        addbmm_scaled=lambda a, b, c: c[0].addbmm(a, b, beta=-0.5, alpha=2.5),
    )
    def test_batched_product(self, conform: Conform, multiply: Function) -> None:
        conform(multiply, (randn(2, 3, 4), randn(2, 4, 5), randn(2, 3, 5)))

    def test_baddbmm_scaled_by_tensors(self, conform: Conform) -> None:
        conform(
            lambda a, b, c, alpha, beta: c.baddbmm(a, b, beta=beta, alpha=alpha),
            (randn(2, 3, 4), randn(2, 4, 5), randn(2, 3, 5), tensor(2.5), tensor(-0.5)),
        )

    @min_opset(12)
    @each(
        "equation, shapes",
        batched_product=("bij,bkj->bik", [(2, 3, 4), (2, 5, 4)]),
        implicit_output=("kj,ji", [(3, 4), (4, 5)]),
        ellipsis=("...ij,j->i...", [(2, 5, 3, 4), (4,)]),
        diagonal=("bii->bi", [(2, 3, 3)]),
        three_operands=("bi,oij,bj->bo", [(2, 3), (5, 3, 4), (2, 4)]),
    )
    def test_einsum(self, conform: Conform, equation: str, shapes: list[Shape]) -> None:
        conform(lambda *operands: torch.einsum(equation, *operands), [randn(s) for s in shapes])

    @min_opset(12)
    @each("dtype", int32=torch.int32, bool=torch.bool)
    def test_einsum_widens_a_sum(self, conform: Conform, dtype: torch.dtype) -> None:
        conform(lambda x: torch.einsum("ij->j", x), tensor([[1, 0, 3], [2, 0, 0]]).to(dtype))

    @each(
        "multiply",
        dot=lambda a, b: a[0].dot(b[1]),
        outer=lambda a, b: a[0].outer(b[:, 0]),
        cross=lambda a, b: linalg.cross(a, b),
        cross_on_first_axis=lambda a, b: linalg.cross(a[:3], b[:3], dim=0),
        tensordot=lambda a, b: torch.tensordot(a, b[:, 1:], ([0], [0])),
        distances=lambda a, b: torch.cdist(a, b[1:]),
        cubic_distances=lambda a, b: torch.cdist(a, b[1:], p=3),
        distances_from_a_batch=lambda a, b: torch.cdist(a[None, :1], b),
    )
    def test_vector_product(self, conform: Conform, multiply: Function) -> None:
        conform(multiply, (randn(4, 3), randn(4, 3)))

    def test_tensordot_of_empty_tensor(self, conform: Conform) -> None:
        conform(lambda a, b: torch.tensordot(a, b, ([0], [0])), (randn(3), randn(3, 0, 2)))

    @each(
        "compute",
        det=since(11, linalg.det),
        logdet=since(11, lambda x: (x @ x.transpose(1, 2) + torch.eye(3)).logdet()),
        slogdet=since(11, linalg.slogdet),
        trace=lambda x: x[0].trace(),
    )
    def test_square_matrix(self, conform: Conform, compute: Function) -> None:
        conform(compute, randn(2, 3, 3))
