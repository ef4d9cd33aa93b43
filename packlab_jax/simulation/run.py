"""`Run`, the result of `sample`, and the functions that return one. `results/` computes it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from packlab_jax.analysis import crystals
from packlab_jax.analysis.bound_observable import Observables
from packlab_jax.core.arguments import check_count
from packlab_jax.io.atomic import PathLike
from packlab_jax.packing import Packing
from packlab_jax.released_names import forward_released_names
from packlab_jax.rendering.inference_data import make_posterior
from packlab_jax.rendering.text_tables import format_rows, make_estimate_rows, make_printable
from packlab_jax.runtime.devices import share_errors_across_hosts
from packlab_jax.simulation.arguments import MAX_PHASE_SWEEPS
from packlab_jax.simulation.checkpoint import migrations, released_pickles, schema
from packlab_jax.simulation.checkpoint.archive import Archive, Arrays, Header
from packlab_jax.simulation.checkpoint.pickled_analysis import restore_analysis, serialize_analysis
from packlab_jax.simulation.diagnostics import caging
from packlab_jax.simulation.driver import run_remaining_sweeps
from packlab_jax.simulation.results.analysis import RunAnalysis
from packlab_jax.simulation.results.attributes import compute_attributes
from packlab_jax.simulation.results.description import describe_run, list_notes
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.simulation.user_code import rebind_user_code
from packlab_jax.stats.estimate import Estimate
from packlab_jax.units import Length, make_read_only
from packlab_jax.xla.forking import check_not_forked

forward_released_names(__name__)

Value = TypeVar("Value")


class FrozenMapping(Mapping[str, Value]):
    """A read-only dict that, unlike a mapping proxy, can be pickled."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        self._items = dict(items)  # released pickles hold this attribute name

    def __getitem__(self, name: str) -> Value:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """What `sample` recorded after the burn-in.

    Passing `step_size` (or the same `kernel`), `burn_in`, `interval`, `measurement_interval` and
    `seed` back to `sample` repeats the run. All displacements exclude the drift of the whole system
    under event chains. A run can be pickled; like a checkpoint, the pickle omits your functions.

    Attributes:
        final: The last configurations, shaped (chains).
        frames: Evenly spaced configurations, shaped (chains, frames); None if none were requested.
        traces: Each observable's draws, shaped (chains, draws, ...). Draw k was taken
            (k + 1) × `interval` sweeps after the burn-in. Built-in arrays have no trace.
        estimates: Each observable's `Estimate`.
        msd: The mean squared displacement at each draw, shaped (chains, draws) [length²].
        displacements: Unwrapped, shaped (chains, N, d) [length].
        diameters_travelled: The root mean square displacement, in mean diameters.
        acceptance_rate: The accepted fraction of Metropolis moves, or the fraction of event chains
            that did not jam. None for a `kernel` with neither.
        acceptance_by_species: That of Metropolis moves for up to 256 species, or None.
        collisions_per_particle: In one sweep of event chains, or None.
        swap_acceptance: The accepted fraction of swaps, or None.
        volume_acceptance: The accepted fraction of volume moves, or None.
        kernel_info: Each move's info, summed over the sweeps of each chain, by the name of the
            move or of your function: a dict of arrays shaped (chains, ...), or one such array.
        step_size: Of the first local move: one, or one per species [length]. None without one.
        burn_in: The sweeps that were discarded.
        sweeps: The sweeps of each chain after the burn-in.
        interval: The sweeps between draws.
        seed: As given to `sample`.

    Example:
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
        >>> run.final.shape, run.msd.shape
        ((4,), (4, 20))
        >>> run.kernel_info["metropolis"]["attempted"].tolist()
        [6400, 6400, 6400, 6400]
    """

    final: Packing
    frames: Packing | None
    traces: Mapping[str, Any]
    estimates: Mapping[str, Estimate]
    msd: Length
    displacements: Length
    diameters_travelled: float
    acceptance_rate: float | None
    acceptance_by_species: Float[np.ndarray, " species"] | None
    collisions_per_particle: float | None
    swap_acceptance: float | None
    volume_acceptance: float | None
    kernel_info: Mapping[str, Any]
    step_size: Length | None
    burn_in: int
    sweeps: int
    interval: int
    seed: int
    # These are not public. `config` and `progress` determine all other fields.
    config: RunConfig
    progress: RunProgress
    analysis: RunAnalysis

    @share_errors_across_hosts()
    def extend(
        self,
        sweeps: int,
        *,
        checkpoint: PathLike | None = None,
        observables: Observables | None = None,
        kernel: Callable[..., Any] | None = None,
        progress: bool | None = None,
    ) -> "Run":
        """Continue each chain, as if the longer run had been requested at first.

        Args:
            sweeps: Further sweeps of each chain. Draws and frames keep their spacing.
            checkpoint: A new directory to save to, or this run's own. Default: nothing is saved.
            observables: Your own functions again, which are needed after `resume` or unpickling.
            kernel: The `kernel` that `sample` was given, which is needed in the same cases.
            progress: Whether to show a progress bar. Default: in a terminal or notebook.

        Returns:
            A new `Run`; this one is unchanged.

        Raises:
            ValueError: `sweeps` is out of range, `checkpoint` holds a different run, or
                `observables` or `kernel` is missing or differs from the run's.

        Example:
            >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
            >>> run.extend(100).traces["Z"].shape
            (4, 30)
        """
        sweeps = check_count("sweeps", sweeps, minimum=1, maximum=MAX_PHASE_SWEEPS - self.sweeps)
        options = dataclasses.replace(self.config.options, sweeps=self.sweeps + sweeps)
        config = self.config._replace(options=options)
        config = rebind_user_code(config, self.progress, observables, kernel)
        return complete_run(config, self.progress, checkpoint=checkpoint, show_progress=progress)

    @property
    def draw_sweeps(self) -> Int[np.ndarray, " draws"]:
        """The sweeps after the burn-in at which each draw was taken."""
        return self.interval * np.arange(1, self.msd.shape[1] + 1)

    @functools.cached_property
    def travel_by_species(self) -> Float[np.ndarray, " species"]:
        """Each species' median displacement in its own diameters, less the drift of the system."""
        return make_read_only(caging.compute_species_displacements(self.final, self.displacements))

    @functools.cached_property
    def crystallinity(self) -> Float[np.ndarray, " chains"]:
        """The fraction of each chain's particles that end in a crystal, by their bond order."""
        if self.analysis.crystallinity is not None:
            return self.analysis.crystallinity
        return make_read_only(crystals.compute_crystallinity(self.final))

    @property
    def phase(self) -> str | None:
        """One of "fluid", "crystal", "arrested" if caged, or "mixed" if the chains differ."""
        phases = {assessment.phase for assessment in self.analysis.assessments}
        return "mixed" if len(phases) > 1 else phases.pop()

    @property
    def measurement_interval(self) -> int:
        """The sweeps between the measurements that the estimates average."""
        return self.config.options.measurement_interval or self.interval

    @property
    def notes(self) -> list[str]:
        """Warnings that the estimates cannot express. An ordinary run has none."""
        return list_notes(self)

    @property
    def description(self) -> list[str]:
        """Lines that describe the system, and how it was sampled."""
        return describe_run(self)

    def to_arviz(self) -> Any:
        """Convert the traces for ArviZ, which must be installed.

        Returns:
            A `DataTree` or, before ArviZ 1.0, an `InferenceData`, with the traces as its posterior.

        Example:
            >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
            >>> run.to_arviz().posterior["Z"].shape
            (4, 20)
        """
        return make_posterior(self.traces)

    def __repr__(self) -> str:
        rows = make_estimate_rows(self.estimates, self.interval)
        table = [format_rows(rows)] if rows else []
        return make_printable("\n".join(self.description + table + self.notes))

    def _repr_html_(self) -> str:
        from packlab_jax.rendering.html import render_template

        rows = make_estimate_rows(self.estimates, self.interval)
        return render_template("verdicts.html", rows=rows, notes=self.notes, lines=self.description)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the content of a checkpoint and the analysis, so that no class name is stored."""
        header, arrays = schema.serialize_run(self.config, self.progress)
        return restore_run, (header, arrays, serialize_analysis(self.analysis))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Open a pickle of release 5fe3b2b. It has no assessment, so `__getattr__` makes one."""
        archive = migrations.migrate_archive(released_pickles.convert_to_archive(attributes))
        vars(self).update(
            config=schema.restore_config(archive),
            progress=schema.restore_progress(archive),
            _released_analysis=released_pickles.extract_analysis(attributes),
        )

    if not TYPE_CHECKING:  # a type checker would accept every attribute name

        def __getattr__(self, name: str) -> Any:
            """Compute the fields that `__setstate__` left out, when the first of them is read."""
            if name not in self.__dataclass_fields__ or "_released_analysis" not in vars(self):
                return object.__getattribute__(self, name)
            analysis = None if _can_run_jax() else self._released_analysis
            vars(self).update(vars(_build_run(self.config, self.progress, analysis)))
            return vars(self)[name]


def complete_run(
    config: RunConfig,
    progress: RunProgress,
    *,
    checkpoint: PathLike | None,
    show_progress: bool | None,
    loaded_archive: Archive | None = None,
) -> Run:
    """Call `run_remaining_sweeps` under the run's x64 setting, and return its result as a `Run`."""
    with jax.enable_x64(config.options.x64):
        progress = run_remaining_sweeps(
            config,
            progress,
            checkpoint=checkpoint,
            show_progress=show_progress,
            loaded_archive=loaded_archive,
        )
    return _build_run(config, progress)


def restore_run(header: Header, arrays: Arrays, stored_analysis: dict[str, Any]) -> Run:
    """Unpickle a `Run` without JAX programs. Pickles store this function's name and module."""
    archive = migrations.migrate_archive((header, arrays))
    config = schema.restore_config(archive)
    analysis = restore_analysis(stored_analysis, config)
    return _build_run(config, schema.restore_progress(archive), analysis)


def _build_run(
    config: RunConfig, progress: RunProgress, analysis: RunAnalysis | None = None
) -> Run:
    with jax.enable_x64(config.options.x64):
        attributes = compute_attributes(config, progress, analysis)
    for name in "traces", "estimates", "kernel_info":
        attributes[name] = FrozenMapping(attributes[name])
    return Run(**attributes)


def _can_run_jax() -> bool:
    try:
        check_not_forked()
    except RuntimeError:
        return False
    return True
