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
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.backbones.mixed import Mixed, Plan
from acclimate.backbones.views import copied
from acclimate.model import Adaptable, Domain, formats
from acclimate.model.opening import load
from acclimate.serving.moving import free_of_device
from acclimate.support import SOURCE, progress
from acclimate.support.errors import InputError, brief, require
from acclimate.support.files import PathLike, atomic
from acclimate.support.outputs import Output, holding

TOLERANCE = 1e-3  # of the largest logit
ONNX_BYTES = 1_900_000_000  # a protocol buffer holds 2 GiB
AXES = "NCHW"
GRAPH = Output("exists, and is not one of acclimate's exports", holding(b"domains", b"preprocessing"))  # its metadata
SUFFIXES = (".onnx", ".safetensors", ".pt2")

Inputs = dict[str, Tensor]  # "image", and for several domains "domain"
Run = Callable[[Inputs], Tensor]


class Exported(nn.Module):
    """The exported module for one domain: from images in 0 to 1 to raw outputs, or to a detector's boxes."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, model: Adaptable, front: nn.Module | None = None) -> None:
        super().__init__()
        self.front = front
        self.net = net
        if front is not None:
            # As in the model, it comes after any padding that the task adds.
            net.register_forward_pre_hook(lambda _, args: (front(args[0]), *args[1:]))
        self._backbone = model.backbone
        self._task = model.task
        self._preprocessing = model.preprocessing
        # Buffers, as a constant made in `forward` would tie the export to one device.
        for name in ("mean", "std") if model.preprocessing else ():
            self.register_buffer(name, torch.tensor(getattr(model.preprocessing, name)).view(-1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        return self._outputs(partial(self._backbone.run, self.net), image)

    def _outputs(self, net: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
        def one_pass(images: Tensor) -> Tensor:
            return self._task.inference.forward(net, self._normalised(images))

        return self._task.export.exported(one_pass, image)

    def _normalised(self, image: Tensor) -> Tensor:
        if self._preprocessing is None:
            return image.clone() if self._backbone.edits_input else image
        return ((image.flip(1) if self._preprocessing.bgr else image) - self.mean) / self.std


class ExportedMixed(Exported):
    """The exported module for several domains. It also takes each image's domain index."""

    def __init__(self, model: Adaptable, names: list[str], plan: Plan) -> None:
        mixed = Mixed(model.net, model.backbone, plan)
        super().__init__(mixed, model)
        self._count = len(names)
        tables = mixed.tables([model.domain(name).tensors() for name in names])
        self._places = [(path, name) for path, table in tables.items() for name in table]
        for number, (path, name) in enumerate(self._places):
            self.register_buffer(f"table{number}", tables[path][name])

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:  # type: ignore[override]
        tables: dict[str, dict[str, Tensor]] = {path: {} for path, _ in self._places}
        for number, (path, name) in enumerate(self._places):
            tables[path][name] = getattr(self, f"table{number}")
        # ONNX counts a negative index from the end. One past the end is an error on a CPU, as it should be.
        rows = torch.where(domain < 0, self._count, domain)
        logits = self._outputs(lambda inputs: self.net(inputs, rows, tables), image)
        # On a GPU, such a lookup gives zeros, from which the network would compute a plausible answer.
        return logits.masked_fill((rows >= self._count).view(-1, *[1] * (logits.ndim - 1)), torch.nan)


def export(model: Adaptable, path: PathLike, domains: Sequence[str] | str | None = None) -> dict[str, Any]:
    """Write a file that runs without acclimate, and check it against the model.

    One domain is folded into a plain network. Several need .onnx and norm adapters, and the graph then also takes
    `domain`, where 0 is the source.

    Args:
        path: An .onnx, .safetensors or .pt2 file.
        domains: The default is all added domains.

    Returns:
        The "file", its "domains" by index, its "bytes", and the largest "difference" of a logit from the model's.
        That is None for a detector that gave no box to compare.

    Example:
        >>> acclimate.export(model, "field.onnx", "field")
    """
    suffix = Path(path).suffix.lower()
    path = (formats.output("export") if suffix == ".safetensors" else GRAPH).check(path)
    names = [domains] if isinstance(domains, str) else list(model.domains[1:] if domains is None else domains)
    names = [SOURCE, *(name for name in names if name != SOURCE)] if len(names) > 1 else names or [SOURCE]
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. End its name with {', '.join(SUFFIXES)}.")
    if len(names) > 1 and suffix != ".onnx":
        raise InputError(f"A {suffix} file holds one domain. Give one adapter, or export to .onnx.")
    model.check_trained()
    model.check_base(names, thorough=True)
    model = model.on(torch.device("cpu"))
    if len(names) == 1:
        front, plain = model.folded(names[0])
        if front is not None and suffix == ".safetensors":
            raise InputError("A filter cannot be merged into the network's weights. Export to .onnx or .pt2.")
        module = Exported(plain, model, front)
    elif (mixed := model.mixed(names)) is not None:
        module = ExportedMixed(model, names, mixed.plan)
    else:
        raise InputError(
            "Several adapters share one ONNX graph only if they are `norm` adapters of standard layers. "
            "Export each adapter by itself."
        )
    module.eval()

    free = _free_axes(model)
    try:
        difference = _write(model, module, names, path, free)
    except InputError as error:
        if free == [0] or not model.task.export.graph().may_fix_size or suffix == ".safetensors":
            raise
        difference = _write(model, module, names, path, [0])
        size = "×".join(map(str, model.inputs.shape[1:]))
        progress.note(f"Note: the file takes images of {size} only. For others: {error}")
    return {"file": str(path), "domains": names, "bytes": path.stat().st_size, "difference": difference}


def _free_axes(model: Adaptable) -> list[int]:
    """Return the dynamic axes of `image`. A task that runs on full images leaves their height and width free."""
    sides = model.task.export.tensors(model.inputs.shape, model.classes).input_shape
    batch = [0] if model.task.export.graph().batches else []
    return batch + [axis for axis, side in enumerate(sides, 1) if side < 0]


def _write(model: Adaptable, module: Exported, names: list[str], path: Path, free: list[int]) -> float | None:
    """Export, and return the largest difference from the model on test inputs, or None if all outputs are zero.

    The file is kept only if it matches. Dynamic axes are tested at two sizes, neither of which was traced.
    """
    generator = torch.Generator().manual_seed(0)
    count = max(3, len(names))
    channels, *sides = model.inputs.shape

    def inputs_for(rows: range, size: Sequence[int]) -> Inputs:
        image = torch.rand(len(rows), channels, *(size if 2 in free else sides), generator=generator)
        return {"image": image} | ({"domain": torch.tensor(rows) % len(names)} if len(names) > 1 else {})

    odd = [side + extra for side, extra in zip(sides, (5, 19), strict=False)]
    small = [max(1, side * eighths // 8) for side, eighths in zip(sides, (4, 5), strict=False)]
    traced = inputs_for(range(count if 0 in free else 1), odd)
    others = [range(1, count)] if 0 in free else [range(row, row + 1) for row in range(1, max(2, len(names)))]
    metadata = _metadata(model, names)
    with ExitStack() as files, torch.no_grad():
        temporary = files.enter_context(atomic(path))
        if path.suffix.lower() == ".safetensors":
            run = _weights(model, module.net, metadata, temporary)
        elif path.suffix.lower() == ".pt2":
            run = _program(module, traced, free, metadata, temporary)
        else:
            run = _onnx(model, module, traced, free, metadata, temporary, path, files)
        differences = []
        for rows, size in [(range(1), sides), *((rows, small) for rows in others)]:
            inputs = inputs_for(rows, size)
            each = zip(inputs["image"], rows, strict=True)
            wanted = torch.cat([model.outputs(image[None], [names[row % len(names)]]) for image, row in each])
            with _exporting():
                difference, scale = model.task.export.export_difference(run(inputs), wanted)
            if not difference <= TOLERANCE * scale:
                raise InputError(
                    f"The export's outputs differ from the model's by {difference:.2g}; {path} is not written."
                )
            differences += [difference] if wanted.any() else []  # a detector may find nothing in noise
    return max(differences, default=None)


def _metadata(model: Adaptable, names: list[str]) -> dict[str, str]:
    wanted = model.preprocessing and model.preprocessing.model_dump(exclude={"mean", "std", "bgr"})
    metadata: dict[str, Any] = {
        "classes": model.classes,
        "domains": names,
        "preprocessing": wanted,
        "task": model.task.name,
    }
    metadata |= {"threshold": model.readings["threshold"].value} if "threshold" in model.readings else {}
    metadata |= {"base": formats.fingerprint(model.net), "meaning": model.meaning.model_dump()}
    metadata |= {"adapters": {name: model.digest(name) for name in names if name != SOURCE}}
    return {key: json.dumps(value) for key, value in metadata.items()}


def _weights(model: Adaptable, plain: nn.Module, metadata: dict[str, str], path: Path) -> Run:
    folded = copy.copy(model)
    folded.net = plain
    origin = {key: json.loads(metadata[key]) for key in ("base", "adapters")}
    folded.put(SOURCE, Domain(training={"folded": origin}))
    folded.save(path)
    reopened = load(path, copied(plain), task=model.task)
    return lambda inputs: Exported(reopened[SOURCE], model)(**inputs)


def _traced(module: Exported, inputs: Inputs, free: list[int]) -> torch.export.ExportedProgram:
    shapes = {
        name: {axis: torch.export.Dim.DYNAMIC for axis in free if axis < own.ndim} for name, own in inputs.items()
    }
    return torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)


def _program(module: Exported, inputs: Inputs, free: list[int], metadata: dict[str, str], path: Path) -> Run:
    with _exporting():
        buffer = io.BytesIO()
        program = _traced(module, inputs, free)
        free_of_device(program)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds local file paths
        torch.export.save(program, buffer, extra_files=metadata)
        path.write_bytes(buffer.getvalue())
        reopened = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return lambda inputs: reopened(*inputs.values())


def _onnx(
    model: Adaptable,
    module: Exported,
    inputs: Inputs,
    free: list[int],
    metadata: dict[str, str],
    path: Path,
    final: Path,
    files: ExitStack,
) -> Run:
    """Write the ONNX file, and return a function that runs it. Oversized weights go beside it, in `final`.data."""
    runtime, _ = (require(name, "onnx") for name in ("onnxruntime", "onnxscript"))
    with _exporting():
        program = _onnx_program(model, module, inputs, free)
        graph: Any = program.model.graph
        for value in (*graph.inputs, *graph.outputs):
            named = free if len(value.shape) == inputs["image"].ndim else set(free) & {0}
            value.shape = type(value.shape)([AXES[n] if n in named else side for n, side in enumerate(value.shape)])
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with local file paths
        program.model.metadata_props.update(metadata)
        if sum(tensor.nbytes for tensor in module.state_dict().values()) < ONNX_BYTES:
            path.write_bytes(program.model_proto.SerializeToString())
        else:
            whole = Path(files.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), final.name)
            program.save(whole, external_data=True)
            shutil.copyfile(whole, path)
            shutil.copyfile(f"{whole}.data", files.enter_context(atomic(f"{final}.data")))
            path = whole
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


def _onnx_program(model: Adaptable, module: Exported, inputs: Inputs, free: list[int]) -> Any:
    graph = model.task.export.graph()
    names: dict[str, Any] = {"input_names": list(inputs), "output_names": [graph.output]}
    if not graph.needs_tracing:
        return torch.onnx.export(_traced(module, inputs, free), **names)
    file: Any = io.BytesIO()
    axes = {"image": {axis: AXES[axis] for axis in free}}
    torch.onnx.export(module, tuple(inputs.values()), file, dynamo=False, dynamic_axes=axes, **names)
    proto = require("onnx", "onnx").load_from_string(file.getvalue())
    return torch.onnx.ONNXProgram(require("onnxscript", "onnx").ir.from_proto(proto), None)


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Silence the exporter's logs, warnings and prints, and turn its errors into `InputError`."""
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
