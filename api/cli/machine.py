"""`startile machine`."""

import dataclasses

from startile import Runtime
from startile.cli.output import JsonFlag, print_json, print_table, printable
from startile.kernels.cpu.target import host


def machine(as_json: JsonFlag = False) -> None:
    """Show the devices that a default runtime would use."""
    with Runtime() as runtime:
        devices, home = runtime.devices, runtime.home
    vector_unit = host().unit.name
    if as_json:
        described = [dataclasses.asdict(device) for device in devices]
        print_json(
            {
                "devices": described,
                "rates": "modelled",
                "vector_unit": vector_unit,
                "home": str(home),
            }
        )
        return
    print_table(
        ("device", "model", "workers", "memory node", "GFLOP/s a worker (modelled)"),
        [(d.name, d.model, d.workers, d.node, f"{d.flops_per_second / 1e9:.0f}") for d in devices],
    )
    print(f"\nCPU kernels: {vector_unit}\nModels and compiled kernels: {printable(str(home))}")
