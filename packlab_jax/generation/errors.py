"""The failure that every method of `pack` reports in the same way."""


class PackingFractionError(Exception):
    """A method could not reach the requested packing fraction. `pack` raises it as a `ValueError`.

    Attributes:
        method: The method that failed.
        relative_fraction: The packing fraction that it reached, divided by the requested one.
    """

    def __init__(self, method: str, relative_fraction: float) -> None:
        self.method = method
        self.relative_fraction = relative_fraction
