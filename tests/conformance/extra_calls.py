"""Samples for the operators that OpInfo does not reach, and that no related call stands in for."""

import itertools

import torch
import torch.nn.functional as F
from aten_calls import DEVICE

aten = torch.ops.aten


def floats(*sizes):
    return torch.rand(sizes, device=DEVICE) + 0.25


def integers(*sizes, dtype=torch.int64):
    return torch.randint(3, sizes, dtype=dtype, device=DEVICE)


def elementwise():
    for name in ("__lshift__", "__rshift__", "__xor__"):
        yield getattr(aten, name), integers(3, 1, 4), integers(2, 4, dtype=torch.int32)
        yield getattr(aten, name), integers(3, 4), integers(3, 4)
    yield (lambda x: torch.gradient(x, spacing=0.5, dim=[1, 0]), floats(3, 4))
    yield (lambda x: torch.gradient(x, spacing=[floats(4).cumsum(0)], dim=1), floats(3, 4))
    yield aten.fill.Tensor, floats(3, 4), floats()
    yield aten.fill_diagonal_, floats(3, 4), 2.0
    yield aten.to.other, floats(3, 4), integers(2)
    yield aten.to.other, floats(3, 4), floats(2)
    yield torch.ops.prims.convert_element_type, floats(3, 4), torch.float64
    yield torch.ops.prims.convert_element_type, floats(3, 4), torch.float32


def views():
    yield aten._reshape_alias, floats(3, 4), [4, 3], [1, 2]
    yield aten._neg_view, floats(3, 4)
    yield aten.moveaxis.int, floats(2, 3, 4), 0, -1
    yield aten.split.sizes, floats(5, 4), [2, 3]
    yield aten.unsafe_split_with_sizes, floats(5, 4), [1, 3], 1
    for dtype in (torch.float32, torch.int32, torch.uint8, torch.float64, torch.complex64):
        yield aten.view.dtype, floats(3, 4), dtype


def sizes_and_asserts():
    for op in (aten.numel, aten.sym_numel, aten.sym_storage_offset, aten.sym_is_contiguous):
        yield op.default, floats(2, 3, 4)
    for op in (aten.size, aten.stride, aten.sym_size, aten.sym_stride):
        yield op.int, floats(2, 3, 4), -2
    yield aten._assert_async.default, floats(1)
    yield aten._assert_async.msg, floats(), "positive"
    yield aten._assert_scalar, True, "holds"
    yield aten._assert_tensor_metadata, floats(2, 3), [2, 3], [3, 1], torch.float32
    yield aten.sym_constrain_range, 3
    yield aten.sym_constrain_range_for_size, 3
    yield aten._print, ""


def factories_and_draws():
    for window in (
        torch.bartlett_window,
        torch.blackman_window,
        torch.hamming_window,
        torch.hann_window,
    ):
        yield window, 5
    yield torch.hamming_window, 5, False
    yield torch.hann_window, 1, False
    yield torch.randperm, 5
    yield (lambda: aten.rand.generator([2, 3], generator=None),)
    yield (lambda: aten.randn.generator([2, 3], generator=None),)
    yield torch.rand_like, floats(2, 3, 4)
    yield torch.poisson, floats(2, 3, 4)
    yield aten.bernoulli.Tensor, floats(2, 3, 4), floats(4) / 2
    for p, train in itertools.product((0.0, 0.5, 1.0), (True, False, None)):
        yield aten.native_dropout, floats(2, 3, 4), p, train


def products_and_indexing():
    yield aten._addmm_activation, floats(4), floats(2, 3), floats(3, 4)
    yield aten._int_mm, integers(24, 8, dtype=torch.int8), integers(8, 16, dtype=torch.int8)
    vector = torch.complex(floats(4), floats(4))
    for product in (torch.matmul, F.linear, torch.linalg.vecdot, torch.inner):
        yield product, vector, vector.flip(0)
    yield torch.slogdet, floats(2, 3, 3)
    yield torch.linalg.multi_dot, [vector, vector.flip(0)]
    yield aten.isin.Tensor_Scalar, integers(3, 4), 2
    yield aten.norm.Scalar, floats(3, 4), 3
    yield aten._euclidean_dist, floats(2, 3, 4), floats(2, 5, 4)
    yield aten.frobenius_norm.dim, floats(2, 3, 4), [0, 2], True
    yield (
        lambda x: aten.norm.ScalarOpt_dim_dtype(x, 2, [1], False, dtype=torch.float64),
        floats(2, 3, 4),
    )
    for indices in ([integers(2)], [None, integers(2)], [integers(2), None, integers(2)]):
        yield aten._unsafe_index.Tensor, floats(3, 4, 5), indices
        yield aten._unsafe_index_put, floats(3, 4, 5), indices, floats()
        yield aten._index_put_impl_, floats(3, 4, 5), indices, floats()


def layers():
    image, statistics = floats(2, 4, 5, 6), [floats(4) for _ in range(4)]
    yield aten._batch_norm_no_update, image, *statistics, 0.1, 1e-5
    yield aten._native_batch_norm_legit_no_training, image, *statistics, 0.1, 1e-5
    yield aten.batch_norm_update_stats, image, *statistics[:2], 0.1
    yield (
        aten._convolution.default,
        image,
        floats(3, 4, 2, 2),
        None,
        [1, 1],
        [0, 0],
        [1, 1],
        False,
        [0, 0],
        1,
        False,
        False,
        True,
        True,
    )
    yield aten.affine_grid_generator, floats(2, 2, 3), [2, 3, 4, 5], False
    yield aten.affine_grid_generator, floats(2, 3, 4), [2, 3, 4, 5, 6], True
    yield lambda x: F.interpolate(x, (3, 8), mode="bicubic", antialias=True), image
    yield aten._upsample_bicubic2d_aa_backward, image, [5, 6], [2, 4, 3, 3], False
    yield aten.embedding_backward, floats(2, 5, 4), integers(2, 5), 3, -1, False, False
    bags = integers(5).sort().values
    yield (
        aten._embedding_bag_dense_backward,
        floats(3, 4),
        integers(5),
        bags,
        integers(3) + 1,
        integers(3),
        3,
        False,
        0,
        None,
    )
    for dim, sizes in ((0, (3, 1, 1)), (1, (1, 4, 1)), (2, (1, 1, 5))):
        yield aten._weight_norm, floats(3, 4, 5), floats(*sizes), dim
    yield (
        aten._weight_norm_interface_backward,
        floats(3, 4),
        floats(3, 4),
        floats(3, 1),
        floats(3, 1),
        0,
    )
    on, zero = torch.ones_like(integers(1)), torch.zeros_like(integers(1, dtype=torch.int32))
    yield (
        torch.fused_moving_avg_obs_fake_quant,
        image,
        on,
        on,
        -floats(1),
        floats(1),
        floats(1),
        zero,
        0.5,
        0,
        255,
        0,
    )
    yield F.max_pool3d, image.permute(3, 0, 1, 2), 2
    for dropout in (0.0, 0.5):
        yield F.scaled_dot_product_attention, image, image, image, None, dropout


def recurrent_layers():
    kinds = (
        torch.nn.LSTM,
        torch.nn.GRU,
        torch.nn.RNN,
        lambda *a, **k: torch.nn.RNN(*a, nonlinearity="relu", **k),
    )
    for kind, trains, dropout in itertools.product(kinds, (True, False), (0.0, 0.5)):
        layer = kind(
            3, 4, num_layers=2, dropout=dropout, batch_first=trains, bidirectional=dropout > 0
        )
        layer.train(trains).requires_grad_(False).to(DEVICE)
        yield layer, floats(5, 2, 3)
        yield layer, torch.nn.utils.rnn.pack_sequence([floats(3, 3), floats(2, 3)])
    yield torch.nn.LSTM(3, 4, proj_size=2, device=DEVICE), floats(5, 2, 3)
    for cell in (
        torch.nn.LSTMCell(3, 4),
        torch.nn.GRUCell(3, 4),
        torch.nn.RNNCell(3, 4),
        torch.nn.RNNCell(3, 4, nonlinearity="relu"),
    ):
        yield cell.to(DEVICE), floats(2, 3)


def extra_samples():
    """Each is a function and its arguments."""
    families = (
        elementwise,
        views,
        sizes_and_asserts,
        factories_and_draws,
        products_and_indexing,
        layers,
        recurrent_layers,
    )
    return [sample for family in families for sample in family()]
