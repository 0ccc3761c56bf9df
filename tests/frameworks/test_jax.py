"""JAX arrays through the `sb.` functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import samebits as sb
from tests.support import calls
from tests.support.bits import assert_same_bits, assert_same_results
from tests.support.frameworks import assert_same_as_numpy

GRID = sb.Affine(0.1, 3, "int8")
X = calls.tensor((8, 12, 5), finite=True)
BY_CHANNEL = calls.affine(X.shape, axis=1)
GRIDS = [GRID, BY_CHANNEL, sb.Dynamic("int4", -1), sb.Dynamic("int8"), sb.Dynamic("int4", 1, 5)]


def fake(x, params=GRID, **options):
    return sb.fake_quantize(x, params, "pytorch", **options)


@pytest.mark.parametrize("real", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("dialect", "axis", "block_size"),
    [("pytorch-cuda", None, None), ("litert", 1, None), ("tensorflow", 0, 4)],
)
def test_every_operator_gives_numpys_bits(dialect, axis, block_size, real):
    for call in calls.every_operator(dialect, (9, 37), real, "int8", axis, block_size):
        assert_same_as_numpy(call, jnp.asarray, np.asarray, jax.Array)
        assert_same_as_numpy(call, jnp.asarray, np.asarray, jax.Array, lambda f: jax.jit(f)())


def test_a_large_array_runs_on_threads_under_jit():
    x = calls.tensor((1000, 1001))
    assert_same_bits(jax.jit(fake)(x), fake(x))


def test_float64():
    x = calls.tensor(999, np.float64)
    with jax.enable_x64(True):
        assert_same_bits(jax.jit(fake)(jnp.asarray(x)), fake(x))
    with pytest.raises(TypeError, match="jax_enable_x64"):
        sb.dequantize(sb.quantize(jnp.ones(3), GRID, "pytorch"), "pytorch", "float64")


def test_a_float64_scale_is_measured_as_float32():
    q, expected = (sb.quantize(x, sb.Dynamic(), "executorch") for x in (jnp.asarray(X), X))
    assert_same_bits(q.codes, expected.codes)
    assert_same_bits(q.params.scale, np.float32(expected.params.scale))


@pytest.mark.parametrize(
    "params", [sb.Affine(1 / 255, 0, "uint8"), sb.Affine([1 / 255], [0], "uint8", 0), sb.Dynamic()]
)
def test_a_grid_passed_through_jit_keeps_its_precision(params):
    x = np.float32([0.5])
    through_jit = jax.jit(lambda x, params: sb.quantize(x, params, "pytorch-cuda"))(x, params)
    assert_same_bits(through_jit.codes, sb.quantize(x, params, "pytorch-cuda").codes)


def test_grids_are_pytrees_whichever_is_imported_first(run_python):
    for imports in ("jax, samebits", "samebits, jax"):
        run_python(f"""
            import {imports}
            one = jax.numpy.ones(())
            assert len(jax.tree.leaves(samebits.Affine(one, one))) == 2
        """)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradients(wrap):
    dy = calls.tensor(X.shape, seed=1, finite=True)
    for params in GRIDS:
        (dx,) = jax.vjp(wrap(lambda x, params=params: fake(x, params)), X)[1](dy)
        assert_same_bits(dx, sb.fake_quantize_grad(dy, X, params, "pytorch")[0])

    learned = sb.Affine(jnp.asarray(BY_CHANNEL.scale), jnp.float32(BY_CHANNEL.zero_point), axis=1)
    got = jax.vjp(wrap(lambda x, p: fake(x, p, learnable=True, grad_factor=0.5)), X, learned)[1](dy)
    assert_same_results(got, sb.fake_quantize_grad(dy, X, BY_CHANNEL, "pytorch", True, 0.5))


def test_a_range_learns_its_ends():
    def loss(ends):
        return sb.fake_quantize(np.float32([-3, -2, 0.5, 4]), ends, "tensorflow-vars").sum()

    gradient = jax.grad(loss)(sb.Range(jnp.float32(-1), jnp.float32(1), "uint8"))
    assert (gradient.min, gradient.max) == (2, 1)


def test_gradients_without_the_flag_are_an_error():
    with pytest.raises(ValueError, match="learnable"):
        jax.grad(lambda scale: fake(jnp.ones(3), sb.Affine(scale)).sum())(0.1)


@pytest.mark.parametrize("params", GRIDS)
def test_vmap(params):
    batch = np.stack([X, -X, X / 3], axis=2)
    expected = [fake(batch[:, :, index], params) for index in range(3)]
    assert_same_bits(jax.vmap(lambda x: fake(x, params), 2)(batch), np.stack(expected))


def test_vmap_over_parameters_and_gradients():
    scales = np.float32([0.1, 0.03])
    got = jax.vmap(jax.grad(lambda scale: fake(X, sb.Affine(scale), learnable=True).sum()))(scales)
    ones = np.ones_like(X)
    assert_same_bits(
        got, [sb.fake_quantize_grad(ones, X, sb.Affine(s), "pytorch", True)[1] for s in scales]
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("params", GRIDS)
def test_sharded_arrays(params, axis_type):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("rows", "columns"))
    x = jax.device_put(X, sharding)
    function = jax.jit(lambda x: fake(x, params))
    assert_same_bits(fake(x, params), fake(X, params))
    assert_same_bits(function(x), fake(X, params))
    with jax.set_mesh(mesh):
        dx = jax.grad(lambda x: function(x).sum())(x)
    assert_same_bits(dx, sb.fake_quantize_grad(np.ones_like(X), X, params, "pytorch")[0])
    if isinstance(params, sb.Affine):
        assert function(x).sharding.is_equivalent_to(sharding, 3)
        assert "all-gather" not in function.lower(x).compile().as_text()


def test_shard_map():
    mesh, rows = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    assert_same_bits(jax.shard_map(fake, mesh=mesh, in_specs=rows, out_specs=rows)(X), fake(X))

    def loss(scale, x):
        return fake(x, sb.Affine(scale), learnable=True).sum()

    shared = (PartitionSpec(), rows)
    total = jax.shard_map(
        lambda *a: jax.lax.psum(loss(*a), "rows"), mesh=mesh, in_specs=shared, out_specs=shared[0]
    )
    x = np.full((8, 3), 200, np.float32)
    assert jax.grad(total)(1.0, x) == 24 * 127


def test_values_are_checked_unless_they_are_traced():
    infinite = jnp.array([1, jnp.inf])
    with pytest.raises(ValueError, match="infinite range"):
        sb.calibrate(infinite, sb.Dynamic(), "pytorch")
    with pytest.raises(ValueError, match="scale must be finite and nonzero"):
        fake(infinite, sb.Affine(jnp.float32(0)))
    assert np.isnan(jax.jit(lambda x: sb.calibrate(x, sb.Dynamic(), "pytorch"))(infinite).scale)
    with pytest.raises(TypeError, match="out"):
        fake(infinite, out=infinite)


SAVED_FUNCTION = """
    import pickle, jax, numpy as np, samebits as sb
    from jax.experimental import serialize_executable as executables
    x = np.arange(4, dtype="f4") / 3
    grids = (sb.Affine(0.5), sb.Dynamic("int2", symmetric=True))
    function = jax.jit(lambda x: [sb.fake_quantize(x, grid, "litert") for grid in grids])
"""


def test_an_executable_runs_in_another_process(run_python, tmp_path):
    path = str(tmp_path / "executable")
    save = f"""
    with open({path!r}, "wb") as file:
        pickle.dump(executables.serialize(function.lower(x).compile()), file)
    """
    run_python(SAVED_FUNCTION + save, XLA_FLAGS="")
    load = f"""
    import pickle, jax, numpy as np, samebits
    from jax.experimental.serialize_executable import deserialize_and_load
    loaded = deserialize_and_load(*pickle.load(open({path!r}, "rb")))
    print([y.tolist() for y in loaded(np.arange(4, dtype="f4") / 3)])
    """
    assert run_python(load, XLA_FLAGS="") == "[[0.0, 0.5, 0.5, 1.0], [0.0, 0.0, 1.0, 1.0]]\n"


def test_the_persistent_cache_hits(run_python, tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = []
    for _ in range(2):
        output = run_python(SAVED_FUNCTION + "    print(function(x))", **settings)
        runs.append((output, sorted(tmp_path.glob("*-cache"))))
    assert runs[0][1]
    assert runs[0] == runs[1]


def test_int4_codes():
    y = sb.dequantize((jnp.array([-8, 3], jnp.int4), sb.Affine(0.5, 0, "int4")), "onnxruntime")
    assert y.tolist() == [-4, 1.5]
