"""How much work a run does by default. It follows from the network's cost, which is counted and not timed, so that
a seed repeats a run on any machine."""

import math
from dataclasses import dataclass

from acclimate.tasks.records import Length

# Operations an image: `digit-32` takes 0.16 billion, and a ResNet-18 at 128 pixels 1.5 billion.
CHEAP, COSTLY = 0.25e9, 0.75e9
LONG = Length(epochs=30, least=100, share=1.0, batch_size=None)
SHORT = Length(epochs=3, least=50, share=0.25, batch_size=32)


@dataclass(frozen=True)
class Budget:
    cost: float

    def images(self, cheap: int, costly: int) -> int:
        """Return a number of images: `cheap` for a cheap network, `costly` for a costly one, or else in between."""
        return round(self._between(cheap, costly))

    @property
    def length(self) -> Length:
        is_costly = self.cost > math.sqrt(CHEAP * COSTLY)
        return Length(
            epochs=self._between(LONG.epochs, SHORT.epochs),
            least=self._between(LONG.least, SHORT.least),
            share=self._between(LONG.share, SHORT.share),
            batch_size=SHORT.batch_size if is_costly else LONG.batch_size,
        )

    def _between(self, cheap: float, costly: float) -> float:
        """Interpolate geometrically from `cheap` to `costly`, by the logarithm of the network's cost."""
        if self.cost <= CHEAP:
            return cheap
        if self.cost >= COSTLY:
            return costly
        return float(cheap * (costly / cheap) ** math.log(self.cost / CHEAP, COSTLY / CHEAP))
