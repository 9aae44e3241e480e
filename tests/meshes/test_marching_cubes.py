"""Marching cubes: PyTorch3D 0.7.9's recorded meshes, the properties of a good mesh, and values by hand."""

import math
from collections import Counter
from math import inf, nan

import pytest
import skimage.measure
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests import golden
from tests.support import compiler
from tests.support.routes import compiled_only, large_memory, reference
from tritonops import marching_cubes
from tritonops._cases.inputs import generator
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same


def mesh(route, volume, isolevel):
    (vertices,), (faces,) = route(marching_cubes, volume[None], isolevel, False)
    return vertices, faces


def is_degenerate(triangles):
    return ((triangles - triangles.roll(1, 1)).abs() < 1e-5).all(2).any(1)


@golden.cases("marching_cubes", slow=lambda case: case.name == "all_256_cells")
def test_same_triangles_as_pytorch3d(route, case):
    meshes = zip(
        *route(marching_cubes, launches=case.name != "single_slice", **case.inputs, **case.kwargs), strict=True
    )
    recorded = case.outputs
    peer_vertices, peer_faces = (recorded[name].split(recorded[f"num_{name}"].tolist()) for name in ("verts", "faces"))
    for index, (vertices, faces) in enumerate(meshes):
        ours, peers = vertices[faces], peer_vertices[index][peer_faces[index]]
        if "num_faces_with_degenerate" in case.meta:
            assert len(ours) == case.meta["num_faces_with_degenerate"][index]
            ours = ours[~is_degenerate(ours)]
            assert len(ours) == case.meta["num_faces_nondegenerate"][index]
        if case.meta.get("cpu_drops_valid_faces"):
            rest = iter(ours)
            assert all(any(torch.allclose(ours, peer, rtol=1e-5, atol=1e-4) for ours in rest) for peer in peers)
        else:
            torch.testing.assert_close(ours, peers, rtol=1e-5, atol=1e-4)


def assert_closed(vertices, faces):
    """Every vertex is used, and each side of a triangle is met as often in the opposite direction."""
    assert faces.unique().tolist() == list(range(len(vertices)))
    sides = Counter(map(tuple, torch.stack([faces, faces.roll(-1, 1)], 2).view(-1, 2).tolist()))
    assert all(sides[b, a] == count for (a, b), count in sides.items())


def enclosed(vertices, faces):
    """Positive if normals point outwards."""
    return float(torch.linalg.det(vertices[faces].double()).sum() / 6)


@settings(max_examples=12)
@given(st.tuples(*[st.integers(1, 7)] * 3), st.integers(0, 999), st.sampled_from([1, 100]))
@pytest.mark.slow
def test_surface_inside_the_volume_is_closed(route, shape, seed, steps):
    inner = torch.randint(-steps, steps + 1, shape, generator=generator(seed)).float()
    inner.view(-1)[0] = -1
    vertices, faces = mesh(route, torch.nn.functional.pad(inner, (1,) * 6, value=1), 0)
    assert_closed(vertices, faces)
    assert enclosed(vertices, faces) > 0


def test_vertices_are_the_crossed_edges_in_order(route):
    volume = torch.randint(2, (3, 4, 5), generator=generator()).float()
    expected = [
        [x + dx / 2, y + dy / 2, z + dz / 2]
        for z in range(3)
        for y in range(4)
        for x in range(5)
        for dx, dy, dz in ((1, 0, 0), (0, 1, 0), (0, 0, 1))
        if x + dx < 5 and y + dy < 4 and z + dz < 3 and volume[z, y, x] != volume[z + dz, y + dy, x + dx]
    ]
    assert mesh(route, volume, 0.5)[0].tolist() == expected


def ball(side):
    axis = torch.linspace(-1, 1, side)
    return torch.cartesian_prod(axis, axis, axis).norm(dim=1).view(side, side, side)


def test_sphere_converges_and_agrees_with_scikit_image(route):
    errors = []
    for side in (8, 15, 29):
        (vertices,), (faces,) = route(marching_cubes, ball(side)[None], 0.8)
        area, volume = skimage.measure.mesh_surface_area(vertices.numpy(), faces.numpy()), enclosed(vertices, faces)
        errors.append([abs(area / (4 * math.pi * 0.8**2) - 1), abs(volume / (4 / 3 * math.pi * 0.8**3) - 1)])
        peer = skimage.measure.marching_cubes(ball(side).numpy(), 0.8, spacing=[2 / (side - 1)] * 3)[:2]
        # The two cut some quadrilaterals along different diagonals, which matters less as cells shrink.
        assert area == pytest.approx(skimage.measure.mesh_surface_area(*peer), rel=0.4 / side**2)
        assert volume == pytest.approx(abs(enclosed(*(torch.tensor(part.copy()) for part in peer))), rel=1 / side**2)
    coarse, medium, fine = torch.tensor(errors)
    assert (medium < coarse / 3).all()
    assert (fine < medium / 3).all()
    assert (fine < 0.006).all()


@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 4, 4), (16, 16, 16), (17, 16, 16), (3, 37, 37)], ids=str)
def test_only_the_first_and_last_cells_are_cut(route, shape):
    volume = torch.zeros(shape)
    volume[-1, -1, -1] = 1
    z, y, x = (size - 1 for size in shape)
    last = [[x, y, z - 0.5], [x, y - 0.5, z], [x - 0.5, y, z]]
    vertices, faces = mesh(route, volume, 0.5)
    assert (vertices.tolist(), faces.sort().values.tolist()) == (last, [[0, 1, 2]])
    volume[0, 0, 0] = 1
    vertices, faces = mesh(route, volume, 0.5)
    assert (vertices[3:].tolist(), sorted(faces.sort().values.tolist())) == (last, [[0, 1, 2], [3, 4, 5]])


# Rows and planes around a word of 32 voxels, and volumes around a block of 4,096.
SHAPES = [
    (3, 3, 31),
    (3, 3, 32),
    (3, 3, 33),
    (4, 16, 2),
    (4, 11, 3),
    (9, 2, 2),
    (15, 13, 21),
    (16, 16, 16),
    (17, 2, 121),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_routes_agree_around_words_and_blocks(kernel, shape):
    volumes = torch.randn(2, *shape, generator=generator())
    isolevel = 0 if math.prod(shape) < 1000 else 2
    result, expected = (route(marching_cubes, volumes, isolevel) for route in (kernel, reference))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@compiled_only
def test_routes_agree_when_every_cell_is_cut(kernel):
    checkerboard = torch.arange(41 * 39 * 37).view(1, 41, 39, 37) % 2 - 0.5
    volumes = torch.cat([checkerboard, torch.randn(checkerboard.shape, generator=generator())])

    def mesh_and_gradient(volumes):
        vertices, faces = marching_cubes(volumes, 0)
        return vertices, faces, torch.autograd.grad(torch.cat(vertices).square().sum(), volumes)

    volumes.requires_grad_()
    assert_same(kernel(mesh_and_gradient, volumes), reference(mesh_and_gradient, volumes))


@pytest.mark.parametrize("side", [3, pytest.param(300, marks=compiled_only)])
def test_octahedron_far_from_the_origin(route, side):
    volume = torch.zeros(side, side, side, dtype=torch.float16)
    volume[-2, -2, -2] = 1
    vertices, faces = mesh(route, volume, 0.5)
    assert (len(vertices), len(faces)) == (6, 8)
    assert_closed(vertices, faces)
    assert enclosed(vertices - side + 2, faces) == pytest.approx(-1 / 6)


@compiled_only
@large_memory
def test_offsets_past_32_bits(kernel):
    storage = torch.empty(2**31 + 4, dtype=torch.float16, device=kernel.device)
    volume = storage.as_strided((2, 2, 2), (2**31, 2, 1))
    volume[0], volume[1] = 0, 4
    assert mesh(kernel, volume, 1)[0][:, 2].tolist() == [0.25] * 4


@pytest.mark.parametrize(
    ("first", "second", "x", "slopes"),
    [
        (-1, 3, 0.25, [-3 / 16, -1 / 16]),
        (-1, 0, 1, [0, 0]),
        (9e-6, -1, 0, [0, 0]),
        (-3e38, 3e38, 0.5, [0, 0]),
        (-1, inf, 0, [0, 0]),
        (-1, nan, 0, [0, 0]),
        (nan, -1, 1, [0, 0]),
        (-inf, 1, 1, [0, 0]),
        (-inf, nan, 0.5, [0, 0]),
    ],
)
def test_vertex_on_an_edge_by_hand(route, first, second, x, slopes):
    def crossing(ends):
        (vertices,), _ = marching_cubes(ends.expand(1, 2, 2, 2), 0, False)
        return vertices[:, 0], torch.autograd.grad(vertices[0, 0], ends)[0]

    positions, gradient = route(crossing, torch.tensor([first, second], dtype=torch.float32, requires_grad=True))
    assert (positions.tolist(), gradient.tolist()) == ([x] * 4, slopes)


def test_own_level_ignores_non_finite_voxels(route):
    volume = torch.tensor([-inf, 0, 8, nan]).expand(2, 2, 4)
    assert mesh(route, volume, None)[0][:, 0].tolist() == [1.5] * 4


@pytest.mark.parametrize("volumes", [1, 2])
def test_vertices_can_be_scaled_in_place(volumes):
    ends = torch.tensor([-1.0, 3], requires_grad=True)
    vertices, _ = marching_cubes(ends.expand(volumes, 2, 2, 2), 0, False)
    vertices[-1] *= 16
    assert torch.autograd.grad(vertices[-1][0, 0], ends)[0].tolist() == [-3, -1]


def test_empty_meshes(route):
    vertices, faces = route(marching_cubes, torch.ones(2, 3, 3, 3, dtype=torch.float16))
    assert [(t.shape, t.dtype) for t in vertices + faces] == [((0, 3), torch.float32)] * 2 + [((0, 3), torch.int64)] * 2
    assert route(marching_cubes, torch.ones(0, 3, 3, 3), launches=False) == ([], [])


def test_scratch_is_under_a_byte_a_voxel(kernel):
    volumes = torch.zeros(1, 500, 20, 2, device=kernel.device).transpose(1, 2)
    with kernel.active() as launches:
        marching_cubes(volumes)
    buffers = {
        arg.data_ptr(): arg.nbytes for launch in launches for arg in tree_leaves(launch.args) if torch.is_tensor(arg)
    }
    assert 0 < sum(buffers.values()) - volumes.nbytes < volumes.numel()


@pytest.mark.slow
def test_changing_shapes_need_few_compiles(kernel):
    with kernel.active() as launches:
        for shape in [(2, 2, 2), (2, 3, 16), (16, 2, 3), (3, 16, 5), (5, 3, 3), (4, 4, 17)]:
            marching_cubes(moved(torch.randn(1, *shape, generator=generator()), kernel.device), 0)
    assert sorted(compiler.compile_for("sm_90", compiler.described(launches)).values()) == [1, 1, 1, 1, 2]
