"""Compiles the main programs for an H100, with no card, and counts what each would move.

Run it as `python -m benchmarks.accelerator --compile-only`. It needs JAX's CUDA plugin at jaxlib's
version, and `ptxas` on the path. Nothing is run, and bytes are not times.
"""

import functools
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jrbm
from benchmarks import baseline
from benchmarks.harness import random_model
from benchmarks.ising_models import five_graphs
from benchmarks.traffic import traffic_of
from jrbm.ising.annealing.path import SpinPath
from jrbm.ising.sweeps.form import SpinForm
from jrbm.mcmc.annealing.path import Step

# The published specification of an H100 SXM, under the names that XLA gives its entries.
_MULTIPROCESSOR = {
    "fpus_per_core": 128,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_core": 228 * 2**10,
}
_THREAD_BLOCK = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_CARD = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
}


class Program(NamedTuple):
    """One computation, by the library and by the plain formula.

    Attributes:
        name: What it computes.
        ours: The library's function.
        plain: The formula's.
        args: What both take. Only their shapes matter.
        unit: What the bytes are counted for.
        num_units: How many of those there are in one call.
        target: The most bytes for each that the library aims at, if any.
    """

    name: str
    ours: Callable
    plain: Callable
    args: tuple
    unit: str
    num_units: int
    target: int | None = None


@functools.cache
def _on_the_card():
    """Returns the sharding of an array that lies on an H100."""
    entries = _CARD | _MULTIPROCESSOR | _THREAD_BLOCK
    device = " ".join(f"{name}: {value}" for name, value in entries.items())
    description = f'platform_name: "CUDA" gpu_device_info {{ {device} }}'
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=description, topology="1x1x1"
        )
    except (RuntimeError, NotImplementedError) as error:
        version = jax.lib.__version__
        sys.exit(
            f"JAX cannot compile for a GPU here ({error}). Put ptxas on the path, and run: "
            f"pip install jax-cuda13-plugin=={version} jax-cuda13-pjrt=={version}"
        )
    return NamedSharding(Mesh(topology.devices, ("card",)), PartitionSpec())


def compile_for_h100(function, *args):
    """Returns `jit(function)`, compiled for arguments that are shaped as `args`."""
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_on_the_card()), args
    )
    return jax.jit(function).lower(*shapes).compile()


def _rows(program):
    """Yields a row for the library, and one for the formula."""
    for author, function in [("jrbm", program.ours), ("plain", program.plain)]:
        compiled = compile_for_h100(function, *program.args)
        traffic = traffic_of(compiled.as_text())
        row = {
            "program": program.name,
            "by": author,
            "kernels launched": traffic.launches,
            "for each": program.unit,
            "bytes read": traffic.read / program.num_units,
            "bytes written": traffic.written / program.num_units,
            "bytes": traffic.moved / program.num_units,
            "scratch MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
            "open loops": traffic.open_loops,
        }
        if author == "jrbm" and program.target is not None:
            row["target"] = program.target
        yield row


def _times_hessian(function):
    def product(params, change):
        _, gradient_change = jax.jvp(jax.grad(function), (params,), (change,))
        return gradient_change

    return product


def _value_and_gradient(layer, num_hidden, normaliser, targets=(None, None)):
    """Yields the rows for log Z of a model, and for log Z with its gradient."""
    params = random_model(layer, num_hidden)
    value_target, gradient_target = targets
    value = Program(
        name=f"log Z, {layer} × {num_hidden}",
        ours=jrbm.log_partition,
        plain=partial(baseline.log_partition, normaliser=normaliser),
        args=(params,),
        unit="state",
        num_units=2**num_hidden,
        target=value_target,
    )
    yield from _rows(value)
    with_gradient = value._replace(
        name="with its gradient",
        ours=jax.value_and_grad(value.ours),
        plain=jax.value_and_grad(partial(value.plain, checkpoint=True)),
        target=gradient_target,
    )
    yield from _rows(with_gradient)


def binary():
    """The binary kernel, compiled for an H100 and not run."""
    yield from _value_and_gradient(jrbm.Binary(784), 28, jax.nn.softplus, targets=(80, 300))
    yield from _value_and_gradient(jrbm.Binary(700), 29, jax.nn.softplus, targets=(80, 300))


def curvature():
    """A Hessian-vector product, compiled for an H100 and not run."""
    params = random_model(784, 28)
    ours = _times_hessian(jrbm.log_partition)
    plain = _times_hessian(partial(baseline.log_partition, checkpoint=True))
    yield from _rows(Program("784 × 28", ours, plain, (params, params), "state", 2**28))


def categorical():
    """The categorical kernel, compiled for an H100 and not run."""
    yield from _value_and_gradient(jrbm.Categorical(27, 20), 28, baseline.categorical(20))


def quadratic():
    """The quadratic kernel, compiled for an H100 and not run."""
    yield from _value_and_gradient(jrbm.Gaussian(64), 30, baseline.gaussian)


def elimination():
    """Elimination along a band, compiled for an H100 and not run."""
    num_visible = 100
    width = 18
    params = random_model(num_visible, num_visible + width - 1)
    offsets = np.arange(num_visible + width - 1)[None] - np.arange(num_visible)[:, None]
    program = Program(
        name=f"log Z, {num_visible} visible units with {width} neighbours each",
        ours=jrbm.log_partition,
        plain=partial(baseline.banded_log_partition, width=width),
        args=(params.replace(connections=(offsets >= 0) & (offsets < width)),),
        unit="entry of a table",
        num_units=num_visible * 2**width,
    )
    yield from _rows(program)


def chains():
    """Gibbs sweeps and training steps at 784 × 500, compiled for an H100 and not run."""
    num_steps = 1000
    num_chains = 1024
    args = (jax.random.key(0), random_model(784, 500), np.zeros((num_chains, 784), np.float32))
    sweeps = Program(
        name=f"Gibbs sweeps of {num_chains} chains",
        ours=partial(jrbm.gibbs, num_steps=num_steps),
        plain=partial(baseline.gibbs, num_steps=num_steps),
        args=args,
        unit="step, chain and unit",
        num_units=num_steps * num_chains * (784 + 500),
    )
    yield from _rows(sweeps)

    def fit(key, params, data):
        options = {"batch_size": 100, "num_chains": 100, "gibbs_steps": 1}
        adam = optax.adam(1e-3)
        result = jrbm.fit(
            key, params, data, num_steps=num_steps, method="pcd", optimizer=adam, **options
        )
        return result.params

    training = Program(
        name="training steps on 100 rows and chains",
        ours=fit,
        plain=partial(baseline.train, num_steps=num_steps, batch_size=100),
        args=args,
        unit="step and weight",
        num_units=num_steps * 784 * 500,
    )
    yield from _rows(training)


def ising_sweeps():
    """Annealing steps of 1,024 chains of Ising models, compiled for an H100 and not run."""
    num_chains = 1024
    seeds = np.zeros((num_chains, 2), np.uint32)
    betas = np.zeros(num_chains, np.float32)
    step = Step(np.int32(0), seeds, betas, betas)

    for name, model in five_graphs().items():
        model = jax.tree.map(np.float32, model)
        # The tables are made once for a run, so they are arguments here.
        path = jax.eval_shape(_spin_path, model)
        spins = np.ones((path.sweep.num_rows, num_chains), np.int8)
        compiled = compile_for_h100(SpinPath.move, path, step, spins)
        traffic = traffic_of(compiled.as_text())
        yield {
            "graph": name,
            "kernels launched": traffic.launches,
            "bytes for an update": traffic.moved / (num_chains * model.num_spins),
            "scratch MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
            "open loops": traffic.open_loops,
        }


def _spin_path(model):
    form = SpinForm(model.couplings, model.fields, model.edges)
    return SpinPath.of(form, reference=np.ones(model.num_spins, np.int8))


SECTIONS = (binary, curvature, categorical, quadratic, elimination, chains, ising_sweeps)
