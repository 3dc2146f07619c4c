"""`export`: files that run without acclimate."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.core import SOURCE
from acclimate.core.outputs import logits_of
from acclimate.data.preprocessing import Preprocessing, normalise
from acclimate.errors import InputError, brief, require
from acclimate.files import PathLike, atomic, check_writable
from acclimate.model import Adaptable
from acclimate.opening import load

TOLERANCE = 1e-3  # of the largest logit
SUFFIXES = (".onnx", ".safetensors", ".pt2")


class Served(nn.Module):
    """Images from 0 to 1 to logits. With `count` domains, `net` also takes each image's position among them."""

    def __init__(self, net: nn.Module, preprocessing: Preprocessing | None, count: int) -> None:
        super().__init__()
        self.net, self._preprocessing, self._count = net, preprocessing, count

    def forward(self, image: Tensor, domain: Tensor | None = None) -> Tensor:
        image = normalise(image, self._preprocessing)
        if domain is None:
            return logits_of(self.net(image))
        # ONNX counts a negative index from the end; one past the end is an error, as it should be.
        return self.net(image, torch.where(domain < 0, self._count, domain))


def export(model: Adaptable, path: PathLike, domains: Sequence[str] | str | None = None) -> dict[str, Any]:
    """Write the `domains`, by default all added ones, as .onnx, .safetensors or .pt2, and check the file.

    One domain is folded into a plain network. Several need .onnx and batch-norm adapters: the graph then also
    takes `domain`, where 0 is the source. Returns the "file", its "domains" by index, "bytes", and the largest
    "difference" of a logit between the file and the model.
    """
    path, suffix = check_writable(path), Path(path).suffix.lower()
    names = [domains] if isinstance(domains, str) else list(model.domains[1:] if domains is None else domains)
    names = [SOURCE, *(name for name in names if name != SOURCE)] if len(names) > 1 else names or [SOURCE]
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. End its name with {', '.join(SUFFIXES)}.")
    if len(names) > 1 and suffix != ".onnx":
        raise InputError(f"A {suffix} file holds one domain. Give one adapter, or export to .onnx.")
    model = copy.deepcopy(model).to("cpu")
    net = model._mixed(names) if len(names) > 1 else model.fold(names[0])
    if net is None:
        raise InputError("One graph serves only norm adapters of batch norm layers. Export each adapter by itself.")

    image = torch.rand(max(3, len(names)), *model._input_shape, generator=torch.Generator().manual_seed(0))
    index = torch.arange(len(image)) % len(names)
    inputs = {"image": image} | ({"domain": index} if len(names) > 1 else {})
    served = Served(net, model.preprocessing, len(names)).eval()
    with atomic(path) as partial, torch.no_grad():
        if suffix == ".safetensors":
            run = _weights(model, names[0], net, partial)
        else:
            run = (_onnx if suffix == ".onnx" else _program)(served, inputs, _about(model, names), partial)
        batch = normalise(image, model.preprocessing)
        wanted = torch.cat([logits_of(model[names[i]](x[None])) for x, i in zip(batch, index, strict=True)])
        # Two batch sizes, neither of them the one that was traced.
        found = torch.cat([run({k: v[part] for k, v in inputs.items()}) for part in (slice(1), slice(1, None))])
        difference = float((found - wanted).abs().max())
        if not difference <= TOLERANCE * max(1.0, float(wanted.abs().max())):
            raise InputError(f"The export's logits differ from the model's by {difference:.2g}; {path} is not written.")
    return {"file": str(path), "domains": names, "bytes": path.stat().st_size, "difference": difference}


Run = Callable[[dict[str, Tensor]], Tensor]


def _about(model: Adaptable, names: list[str]) -> dict[str, str]:
    wanted = model.preprocessing and model.preprocessing.model_dump(exclude={"mean", "std"})
    return {"classes": json.dumps(model.classes), "domains": json.dumps(names), "preprocessing": json.dumps(wanted)}


def _weights(model: Adaptable, name: str, plain: nn.Module, path: Path) -> Run:
    folded = copy.copy(model)
    folded.net, folded._training, folded._signatures = plain, {}, {}
    folded.save(path)
    reopened = load(path, copy.deepcopy(plain))
    return lambda inputs: Served(reopened[SOURCE], model.preprocessing, 1)(**inputs)


def _traced(served: Served, inputs: dict[str, Tensor]) -> torch.export.ExportedProgram:
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    return torch.export.export(served, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)


def _program(served: Served, inputs: dict[str, Tensor], about: dict[str, str], path: Path) -> Run:
    with _exporting():
        buffer = io.BytesIO()
        torch.export.save(_traced(served, inputs), buffer, extra_files=about)
        path.write_bytes(buffer.getvalue())
        reopened = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return lambda inputs: reopened(*inputs.values())


def _onnx(served: Served, inputs: dict[str, Tensor], about: dict[str, str], path: Path) -> Run:
    runtime, _ = (require(name, "onnx") for name in ("onnxruntime", "onnxscript"))
    with _exporting():
        program = torch.onnx.export(_traced(served, inputs), input_names=list(inputs), output_names=["logits"])
        assert program is not None
        graph: Any = program.model.graph
        for value in (*graph.inputs, *graph.outputs):
            value.shape = type(value.shape)(["N", *value.shape[1:]])
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.model.metadata_props.update(about)
        path.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """The exporter talks on every channel, and raises many kinds of error."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        raise InputError(f"PyTorch cannot export this network: {brief(error)} Export to .safetensors.") from error
    finally:
        logging.disable(level)
