"""The first step of every exact function: check a user's model, and centre it."""

from jax.sharding import Mesh

from jrbm.exact.options import LayerName
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes


def check_and_centre(
    params: RBM, mesh: Mesh | None, results: tuple[LayerName, ...] = ()
) -> CentredModel:
    """Returns an equivalent of a user's model in which no huge bias is left, and the way back.

    Args:
        params: The model as the user passed it.
        mesh: If it spans several hosts, they must hold the same model.
        results: The layers whose states or means the user will get. The working dtype must be able
            to tell those apart in the data's own units.
    """
    params = check_params(params)
    params = with_resolved_units(params, *results)
    return meshes.from_first_host(mesh, (params, params.connections), recentre(params))


def prepare(params: RBM, mesh: Mesh | None, results: tuple[LayerName, ...] = ()) -> CentredModel:
    """As `check_and_centre`, and refuses a model whose probabilities its dtype cannot resolve."""
    return precision.check_resolved_model(check_and_centre(params, mesh, results))
