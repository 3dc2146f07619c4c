"""`export`: files that run without acclimate."""

import contextlib
import copy
import io
import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.mixed import Mixed, Plan
from acclimate.backbones.views import copied
from acclimate.model import Adaptable, Domain, formats
from acclimate.model.opening import load
from acclimate.serving.moving import free_of_device
from acclimate.support import SOURCE
from acclimate.support.errors import InputError, brief, require
from acclimate.support.files import PathLike, atomic, check_writable

TOLERANCE = 1e-3  # of the largest logit
ONNX_BYTES = 1_900_000_000  # a protocol buffer holds 2 GiB
SUFFIXES = (".onnx", ".safetensors", ".pt2")


class Normalise(nn.Module):
    """With buffers, which move with the exported module. A constant made in `forward` would tie it to one device."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Adaptable) -> None:
        super().__init__()
        wanted, self._copies = model.preprocessing, model.backbone.edits_input
        self._bgr, self._scales = bool(wanted and wanted.bgr), wanted is not None
        for name in ("mean", "std") if wanted else ():
            self.register_buffer(name, torch.tensor(getattr(wanted, name)).view(-1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        if not self._scales:
            return image.clone() if self._copies else image
        return ((image.flip(1) if self._bgr else image) - self.mean) / self.std


class Served(nn.Module):
    """Images from 0 to 1 to the network's raw outputs."""

    def __init__(self, net: nn.Module, model: Adaptable) -> None:
        super().__init__()
        self.net = net
        self.normalise = Normalise(model)
        self._backbone = model.backbone
        self._task = model.task

    def forward(self, image: Tensor) -> Tensor:
        return self._task.forward(lambda inputs: self._backbone.run(self.net, inputs), self.normalise(image))


class ServedMixed(nn.Module):
    """The same for several domains. It also takes each image's position among them."""

    def __init__(self, model: Adaptable, names: list[str], plan: Plan) -> None:
        super().__init__()
        self.net = Mixed(model.net, model.backbone, plan)
        self.normalise = Normalise(model)
        self._count = len(names)
        self._task = model.task
        tables = self.net.tables([model.domain(name).tensors() for name in names])
        self._places = [(path, name) for path, table in tables.items() for name in table]
        for number, (path, name) in enumerate(self._places):
            self.register_buffer(f"table{number}", tables[path][name])

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        tables: dict[str, dict[str, Tensor]] = {path: {} for path, _ in self._places}
        for number, (path, name) in enumerate(self._places):
            tables[path][name] = getattr(self, f"table{number}")
        # ONNX counts a negative index from the end. One past the end is an error on a CPU, as it should be.
        rows = torch.where(domain < 0, self._count, domain)
        logits = self._task.forward(lambda inputs: self.net(inputs, rows, tables), self.normalise(image))
        # On a GPU, such a lookup gives zeros, from which the network would compute a plausible answer.
        return logits.masked_fill((rows >= self._count).view(-1, *[1] * (logits.ndim - 1)), torch.nan)


def export(model: Adaptable, path: PathLike, domains: Sequence[str] | str | None = None) -> dict[str, Any]:
    """Write the `domains`, by default all added ones, as .onnx, .safetensors or .pt2, and check the file.

    One domain is folded into a plain network. Several need .onnx and norm adapters: the graph then also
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
    model.check_trained()
    model.check_base(names, thorough=True)
    model = model.on(torch.device("cpu"))
    served: nn.Module
    if len(names) == 1:
        served = Served(plain := model.folded(names[0]), model)
    elif (mixed := model.mixed(names)) is not None:
        served = ServedMixed(model, names, mixed.plan)
    else:
        raise InputError(
            "One graph serves only norm adapters, of the usual normalisation layers and of a linear head. "
            "Export each adapter by itself."
        )
    served.eval()

    image = torch.rand(max(3, len(names)), *model.inputs.shape, generator=torch.Generator().manual_seed(0))
    index = torch.arange(len(image)) % len(names)
    inputs = {"image": image} | ({"domain": index} if len(names) > 1 else {})
    with ExitStack() as files, torch.no_grad():
        partial = files.enter_context(atomic(path))
        if suffix == ".safetensors":
            run = _weights(model, plain, _about(model, names), partial)
        elif suffix == ".pt2":
            run = _program(served, inputs, _about(model, names), partial)
        else:
            run = _onnx(served, inputs, _about(model, names), partial, path, files)
        wanted = torch.cat([model.outputs(x[None], [names[i]]) for x, i in zip(image, index, strict=True)])
        # Two batch sizes, neither of them the one that was traced.
        found = torch.cat([run({k: v[part] for k, v in inputs.items()}) for part in (slice(1), slice(1, None))])
        difference = float((found - wanted).abs().max())
        if not difference <= TOLERANCE * max(1.0, float(wanted.abs().max())):
            raise InputError(f"The export's logits differ from the model's by {difference:.2g}; {path} is not written.")
    return {"file": str(path), "domains": names, "bytes": path.stat().st_size, "difference": difference}


Run = Callable[[dict[str, Tensor]], Tensor]


def _about(model: Adaptable, names: list[str]) -> dict[str, str]:
    wanted = model.preprocessing and model.preprocessing.model_dump(exclude={"mean", "std", "bgr"})
    about: dict[str, Any] = {
        "classes": model.classes,
        "domains": names,
        "preprocessing": wanted,
        "task": model.task.name,
    }
    about |= {"base": formats.fingerprint(model.net), "meaning": model.meaning.model_dump()}
    about |= {"adapters": {name: model.digest(name) for name in names if name != SOURCE}}
    return {key: json.dumps(value) for key, value in about.items()}


def _weights(model: Adaptable, plain: nn.Module, about: dict[str, str], path: Path) -> Run:
    folded = copy.copy(model)
    folded.net = plain
    origin = {key: json.loads(about[key]) for key in ("base", "adapters")}
    folded.put(SOURCE, Domain(training={"folded": origin}))
    folded.save(path)
    reopened = load(path, copied(plain), task=model.task)
    return lambda inputs: Served(reopened[SOURCE], model)(**inputs)


def _traced(served: nn.Module, inputs: dict[str, Tensor]) -> torch.export.ExportedProgram:
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    return torch.export.export(served, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)


def _program(served: nn.Module, inputs: dict[str, Tensor], about: dict[str, str], path: Path) -> Run:
    with _exporting():
        buffer = io.BytesIO()
        program = _traced(served, inputs)
        free_of_device(program)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, buffer, extra_files=about)
        path.write_bytes(buffer.getvalue())
        reopened = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return lambda inputs: reopened(*inputs.values())


def _onnx(
    served: nn.Module, inputs: dict[str, Tensor], about: dict[str, str], path: Path, final: Path, files: ExitStack
) -> Run:
    """Weights that are too large for one ONNX file go beside it, under its final name and ".data"."""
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
        if sum(tensor.nbytes for tensor in served.state_dict().values()) < ONNX_BYTES:
            path.write_bytes(program.model_proto.SerializeToString())
        else:
            whole = Path(files.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), final.name)
            program.save(whole, external_data=True)
            shutil.copyfile(whole, path)
            shutil.copyfile(f"{whole}.data", files.enter_context(atomic(f"{final}.data")))
            path = whole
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
