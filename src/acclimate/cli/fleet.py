"""The commands for running many sites."""

import gc
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import acclimate
from acclimate.cli import display
from acclimate.cli import options as o
from acclimate.cli.display import Result
from acclimate.support.errors import InputError

# The causes of drift under which each requirement still holds.
ALLOWED_CAUSES: dict[str, list[str | None]] = {"no-drift": [None], "same-appearance": [None, "class-mix"]}


def serve(
    model: o.ModelFile,
    network: o.ModelNetwork,
    hardware: o.Hardware,
    adapters: Annotated[
        Path | None, Option(metavar="DIR", help="A folder of adapters. The server follows its changes.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port. 0 takes a free one.")] = 8000,
    token: Annotated[
        str | None, Option(envvar="ACCLIMATE_TOKEN", help="The bearer token that clients must send.")
    ] = None,
    no_token: Annotated[bool, Option("--no-token", help="Let anyone who can reach the address use it.")] = False,
    queue: Annotated[int, Option(min=1, help="The most requests at a time; further ones get 503.")] = 128,
    batch_size: Annotated[int, Option(min=1, help="The most images in one pass.")] = 16,
    json: o.Json = False,
) -> None:
    """Serve a folder of adapters over HTTP, from one copy of the network."""

    def announce(result: dict[str, Any]) -> None:
        display.show(result, json, display.serve)
        sys.stdout.flush()
        gc.freeze()  # or each full collection would hold up all requests, to walk the libraries' million objects

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("acclimate.serve").setLevel(logging.INFO)
    flags = o.given(host=host, port=port, token=token, queue=queue, batch_size=batch_size) | hardware.keywords()
    acclimate.serve(network.open(model), adapters, no_token=no_token, on_ready=announce, **flags)


def drift(
    context: typer.Context,
    inputs: o.Inputs,
    run: o.Run,
    adapter: o.Adapters = None,
    domain: Annotated[
        str | None,
        Option(metavar="NAME", help="The domain to compare with. Default: the only adapter, or the nearest."),
    ] = None,
    require: Annotated[
        str | None, Option(metavar="no-drift|same-appearance", help="Exit with status 3 on this kind of drift.")
    ] = None,
) -> Result:
    """Tell whether new images still look like those that a domain was fitted on."""
    if require is not None and require not in ALLOWED_CAUSES:
        raise InputError(f"Unknown requirement '{require}'. Use no-drift or same-appearance.")
    model, images = inputs.open()
    o.load_adapters(model, [*(adapter or []), *map(Path, context.args)])
    result = acclimate.drift(model, images, domain, **run.keywords())
    met = None if require is None else result.cause in ALLOWED_CAUSES[require]
    return {**asdict(result), "require": require, "met": met}


def cache(clear: Annotated[bool, Option("--clear", help="Empty the cache.")] = False) -> Result:
    """List the cache of decoded images and downloads, or clear it."""
    return acclimate.cache(clear)
