"""The sizes of the neighbor tables, and of the reads from them. They affect only the speed.

No search can overflow: a run that is longer than a read takes another read.
"""

from typing import Any, NamedTuple


class BinBudget(NamedTuple):
    """How many bins a `CellGrid` allocates: `minimum + per_particle * N`.

    A bin then holds about 1 / `per_particle` particles. More bins shorten the runs in two ways. A
    run is rounded outward by up to two bins. And a column is at least as wide as a cube that holds
    5 / `per_particle` particles, even if the cutoff is shorter. But each bin costs one step of the
    prefix sum whenever the table is built. `minimum` leaves the smallest system one whole column.
    """

    minimum: int
    per_particle: float

    def count_bins(self, particle_count: int, grid_count: int = 1) -> int:
        """The number of bins for `particle_count` particles in `grid_count` grids."""
        return grid_count * self.minimum + int(self.per_particle * particle_count)

    def count_further_bins(self, particle_counts: Any) -> Any:
        """The bins beyond `minimum`, for an integer array. `per_particle` is taken in quarters."""
        return particle_counts * int(4 * self.per_particle) // 4


# Columns are two cutoffs wide, so in a dense 3D fluid these bins are about a quarter of a diameter
# long. Finer ones would seldom save a read, and the table is rebuilt in every sweep.
LEVEL_BINS = BinBudget(minimum=12, per_particle=1.25)
# Columns are one cutoff wide, and the cutoff is often near contact. This allows columns as narrow
# as a cube of 1.4 particles, so that a run usually fits in `PAIR_SUM_RUN_WIDTH` slots.
PAIR_SUM_BINS = BinBudget(minimum=8, per_particle=3.5)
# The cutoff is several diameters, so runs are long, and rounding adds only one particle to each.
HISTOGRAM_BINS = BinBudget(minimum=8, per_particle=2)
# The prefix sum is parallel, while each extra candidate costs a gather. Columns may be as narrow as
# a cube of 1.1 particles, which is about one diameter in a dense fluid.
ACCELERATOR_BINS = BinBudget(minimum=8, per_particle=4.5)

# The slots of each run that a CPU reads at a time. A dictionary is by dimension.
WINDOW_WIDTH = 8  # for event chains, and for moves unless the caller gives `capacity`
UNIFORM_WINDOW_WIDTHS = {1: 8, 2: 16, 3: 16}  # for moves of equal radii; one holds a whole run
PAIR_SUM_RUN_WIDTH = 8
HISTOGRAM_RUN_WIDTHS = {1: 16, 2: 32, 3: 32}

# The candidates of each particle that an accelerator lists at a time, by dimension. One block
# holds all of them in a dense fluid. A GPU sums up to 31 terms in one thread.
CANDIDATE_BLOCK_SIZES = {1: 8, 2: 16, 3: 30}

# The last level takes all remaining sizes, so more widely spread radii give it long runs.
MAX_LEVELS = 4
# A level takes smaller particles until its runs would hold this many, which nearly fill a window.
TARGET_RUN_LENGTH = 4.8
# A further level costs as much time as this many more slots in each run.
LEVEL_OVERHEAD_SLOTS = 12
# The reach that one run can cover, over the typical reach.
RUN_REACH_RATIO = 1.5
# The trials whose blocks are located at a time. They fit a CPU's first cache.
TRIAL_TILE_SIZE = 384

# The particles whose blocks of candidates fit a CPU's cache together.
PAIR_SUM_TILE_SIZE = 512

# With fewer particles, pair sums compile no program that sets the large ones apart, unless asked.
MIN_PARTITION_PARTICLES = 400
