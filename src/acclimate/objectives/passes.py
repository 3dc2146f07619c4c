"""What an objective may read during one training step."""

from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor

from acclimate.backbones.moments import Moments
from acclimate.backbones.outputs import Outputs
from acclimate.support import SOURCE
from acclimate.support.errors import InputError
from acclimate.tasks import Inputs, Task
from acclimate.tasks.base import Run


class Branch(Protocol):
    """One domain's batch and networks for the current step."""

    images: Tensor
    labels: Tensor

    def outputs(self) -> Outputs: ...

    def rerun(self, images: Tensor, frozen: bool) -> Outputs: ...

    def recorded(self) -> tuple[Outputs, dict[str, Moments]]: ...

    def teacher(self, images: Tensor) -> Outputs: ...

    def own_loss(self, images: Tensor | None, frozen: bool, labels: Tensor) -> Tensor: ...


class Passes:
    """The current batches of the domains that one objective declared, and the network's outputs for them.

    `step` counts from 0, and `progress` runs from 0 towards 1. `task` and `inputs` are the model's.
    """

    def __init__(
        self,
        branches: Mapping[str, Branch],
        labelled: Collection[str],
        shield: bool,
        step: int,
        steps: int,
        task: Task,
        inputs: Inputs,
    ) -> None:
        self.task = task
        self.inputs = inputs
        self._branches = branches
        self._labelled = labelled
        # A loss that reads a target would carry it into the backbone along the source's outputs.
        self._detached = SOURCE if shield and set(branches) != {SOURCE} else None
        self.step = step
        self.progress = step / steps

    def __getitem__(self, domain: str) -> Outputs:
        """Logits and features. They are computed once a step, however many objectives ask."""
        outputs = self._branch(domain).outputs()
        return outputs.detach() if domain == self._detached else outputs

    def loss(self, domain: str, labels: Tensor, images: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        """The task's loss on the domain's batch, or on other `images`."""

        def outputs() -> Tensor:
            return (self[domain] if images is None else self.rerun(domain, images)).logits

        def own_loss(labels: Tensor) -> Tensor:
            return self._branch(domain).own_loss(images, domain == self._detached, labels)

        return self.task.batch_loss(Run(outputs, own_loss), labels, smoothing)

    def class_logits(self, outputs: Outputs) -> Tensor:
        """Return a row of class logits for each image or pixel. Raise `InputError` if the task has none."""
        logits = self.task.class_logits(outputs.logits)
        if logits is None:
            raise InputError(f"This objective needs a choice among classes, which the task '{self.task.name}' lacks.")
        return logits

    def images(self, domain: str) -> Tensor:
        """The batch, as floats from 0 to 1, before normalisation."""
        return self._branch(domain).images

    def labels(self, domain: str) -> Tensor:
        if domain not in self._labelled:
            raise InputError(f"The objective reads the labels of '{domain}' without declaring it in `labelled`.")
        return self._branch(domain).labels

    def rerun(self, domain: str, images: Tensor, *, frozen: bool = False) -> Outputs:
        """Outputs for other images, leaving statistics alone. With `frozen`, only `images` can get gradients."""
        return self._branch(domain).rerun(images, frozen or domain == self._detached)

    def recorded(self, domain: str) -> tuple[Outputs, dict[str, Moments]]:
        """Run an extra pass, and return the task's summary and each image's moments after each normalisation layer."""
        return self._branch(domain).recorded()

    def teacher(self, domain: str, images: Tensor) -> Outputs:
        """Outputs under the run's averaged weights, without gradients."""
        return self._branch(domain).teacher(images)

    def _branch(self, domain: str) -> Branch:
        if domain not in self._branches:
            raise InputError(f"The objective reads the domain '{domain}' without declaring it.")
        return self._branches[domain]
