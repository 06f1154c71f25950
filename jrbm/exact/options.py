"""The options of an exact sum, which travel from a public function down to its solver."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import jax
from jax.sharding import Mesh

from jrbm.exact.enumeration import tiles
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, machine, meshes

LayerName: TypeAlias = Literal["visible", "hidden"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to take a sum. It is static, so other options mean another compiled program.

    Attributes:
        method: `"auto"` takes the fastest kernel, and `"direct"` the plain formula. `"states"`
            takes the fastest one that gives each listed state a weight of its own.
        max_units: log2 of the most states that a sum may have. No program depends on it.
        mesh: The devices to share the sum among, or None for the default one.
        progress: Whether to show a bar. With None, one appears if a person is kept waiting.
        listed: The layer whose states must be listed. With None it is the one that has fewer.
        limits: The shape of tile to use, or None until the platform is known.
        user_limits: The parts of that shape that the user has set.
    """

    method: str = "auto"
    max_units: int = dataclasses.field(default=tiles.MAX_UNITS, compare=False)
    mesh: Mesh | None = None
    progress: bool | None = False
    listed: LayerName | None = None
    limits: tiles.Limits | None = None
    user_limits: tuple[tuple[str, int], ...] = dataclasses.field(default_factory=tiles.user_limits)

    def __post_init__(self) -> None:
        meshes.check_mesh(self.mesh)
        max_units = checks.check_count(self.max_units, "max_units", minimum=0, maximum=math.inf)
        object.__setattr__(self, "max_units", max_units)

    def replace(self, **fields: Any) -> "Options":
        """Returns a copy with those fields changed."""
        return dataclasses.replace(self, **fields)

    def for_platform(self, platform: str, is_own_program: bool = False) -> "Options":
        """Returns a copy whose `limits` suit a platform, such as `"cpu"` or `"gpu"`.

        Only a program of the library's own can ask XLA for a CPU's widest vectors.
        """
        usual = tiles.CPU if platform == "cpu" else tiles.ACCELERATOR
        if platform == "cpu" and is_own_program and machine.has_avx512():
            usual = usual._replace(lanes=16)
        return self.replace(limits=usual._replace(**dict(self.user_limits)))


def layer_asked_about(params: RBM, layer: str | None) -> LayerName | None:
    """Checks a user's `layer=`, and returns the layer that it means, or None for both together.

    A joint density with real-valued hidden units depends on their arbitrary scale, so for those the
    default is the visible layer.
    """
    if layer is None:
        return None if params.hidden_layer.layout.is_discrete else "visible"
    checks.check_choice(layer, "layer", ("joint", "visible", "hidden"))
    if layer == "joint":
        return None
    return "visible" if layer == "visible" else "hidden"
