# The public names. Type checkers read this file, and so does `lazy_loader` at run time.

from . import monte_carlo as monte_carlo
from . import observables as observables
from . import pebbles as pebbles
from . import plots as plots
from . import samplers as samplers
from . import stats as stats
from . import theory as theory
from .analysis.curve import Curve as Curve
from .analysis.measure import measure as measure
from .box import Box as Box
from .chains.expectation import expectation as expectation
from .chains.run import run_chains as run_chains
from .generation.pack import pack as pack
from .io.files import read as read
from .io.files import write as write
from .kernels.compose import compose as compose
from .kernels.event_chain import event_chain as event_chain
from .kernels.metropolis import metropolis as metropolis
from .kernels.swap import swap as swap
from .kernels.volume import volume_move as volume_move
from .packing import Packing as Packing
from .reporting.output_directory import write_results as write_results
from .simulation.resume import resume as resume
from .simulation.run import Run as Run
from .simulation.sample import sample as sample
from .states.state import State as State
from .states.state import separations as separations
from .states.sum_pairs import sum_pairs as sum_pairs
from .states.validation import make_state as make_state
from .stats.estimate import Estimate as Estimate
from .stats.estimate import estimate as estimate
from .unit_registry import ureg as ureg

__version__: str
